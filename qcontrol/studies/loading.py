"""Restore a saved study of either kind."""

from dataclasses import replace

from plants.errors import InputError
from qcontrol.storage import SavedFile
from qcontrol.studies.directory import StudyManifest
from qcontrol.studies.result import StudyResult
lazy from qcontrol.studies.ablation.result import AblationResult
lazy from qcontrol.studies.granularity.result import GranularityResult


def restore_study(saved: SavedFile) -> StudyResult:
    """Return a finished study. This requires neither its plant nor its settings."""
    manifest = saved.parse_content(StudyManifest)
    if manifest.result is None:
        raise InputError("The study is not finished. Run it again to resume it.")
    kind = manifest.requested_settings.get("study")
    if kind not in ("ablation", "granularity"):
        raise InputError(
            f"Unknown study kind {kind!r}; expected 'ablation' or 'granularity'. Upgrade qcontrol."
        )
    result_class = AblationResult if kind == "ablation" else GranularityResult
    return replace(result_class.from_manifest(manifest), reused_run_count=0)
