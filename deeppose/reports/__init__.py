"""Score tables, plots and the HTML report, and the inspection of a data set."""
