from deeppose.cli import run

run()
