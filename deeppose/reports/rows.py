"""The rows of a report's tables. A stage that several entries share is one row."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from deeppose.reports.results import ReportEntry, StageResult


def make_stage_rows(entries: Mapping[str, ReportEntry]) -> dict[str, StageResult]:
    """Return the test stages of `entries` by row name. Each entry has a row for its last stage.

    Entries share a stage if their test metrics are equal in it and in all earlier stages.
    """
    stage_keys = {
        name: tuple(json.dumps(stage.intervals) for stage in entry.test.stages)
        for name, entry in entries.items()
    }
    names_by_prefix: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for name, keys in stage_keys.items():
        for stage_number in range(1, len(keys) + 1):
            names_by_prefix[keys[:stage_number]].append(name)
    complete_cascades, rows = set(stage_keys.values()), {}
    for name, keys in stage_keys.items():
        for stage_number, stage in enumerate(entries[name].test.stages, 1):
            group = names_by_prefix[keys[:stage_number]]
            if stage_number == len(keys):
                rows[format_stage_name(name, stage_number, len(keys))] = stage
            elif name == group[0] and keys[:stage_number] not in complete_cascades:
                title = _format_group_name(group, entries) if len(group) > 1 else name
                rows[format_stage_name(title, stage_number, len(keys))] = stage
    return rows


def format_stage_name(name: str, stage_number: int, stage_count: int) -> str:
    return f"{name}, stage {stage_number}" if stage_count > 1 else name


def format_setting_values(entry: ReportEntry) -> dict[str, str]:
    """Return each swept value of `entry` as it appears in the entry's name, by key."""
    return {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in (entry.settings or {}).items()
    }


def split_trials(entries: Iterable[ReportEntry]) -> list[ReportEntry]:
    """Repeat each of `entries` for every combination of settings that it stands for."""
    return [
        replace(entry, settings=settings, trial_settings=None)
        for entry in entries
        for settings in entry.trial_settings or [entry.settings or {}]
    ]


def find_swept_keys(entries: Sequence[ReportEntry]) -> list[str]:
    """Return the keys of the settings that have several values among a sweep's `entries`."""
    settings = dict.fromkeys(
        item for entry in entries for item in format_setting_values(entry).items()
    )
    return [
        key for key, value_count in Counter(key for key, _ in settings).items() if value_count > 1
    ]


def select_common_settings(
    group: Sequence[dict[str, Any]], others: Iterable[dict[str, Any]]
) -> dict[str, Any]:
    """Return the settings that all of `group` share, to name it.

    If one of `others` has those settings too, return the first of `group` instead.
    """
    common = dict(item for item in group[0].items() if all(item in g.items() for g in group))
    return group[0] if any(common.items() <= other.items() for other in others) else common


def join_settings(values: Mapping[str, str]) -> str:
    return " ".join(map("=".join, values.items()))


def _format_group_name(group: Sequence[str], entries: Mapping[str, ReportEntry]) -> str:
    """Name a `group` of entries by the settings that only they share, or else by its members."""
    if len(group) == len(entries):
        return "all"
    settings = {name: format_setting_values(entry).items() for name, entry in entries.items()}
    shared_settings = {
        key: value
        for key, value in settings[group[0]]
        if all((key, value) in settings[name] for name in group)
    }
    sweep_name = entries[group[0]].sweep_name
    sweep_members = [
        name for name, entry in entries.items() if sweep_name and entry.sweep_name == sweep_name
    ]
    if [name for name in sweep_members if shared_settings.items() <= settings[name]] == group:
        prefix = "" if len(sweep_members) == len(entries) else f"{sweep_name}: "
        return prefix + (join_settings(shared_settings) or "all")
    return f"{group[0]} and {group[1] if len(group) == 2 else f'{len(group) - 1} more'}"
