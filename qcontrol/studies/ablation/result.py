"""The result of an ablation."""

lazy from matplotlib.figure import Figure

from qcontrol.reporting.spreadsheet import encode_csv
from qcontrol.studies.ablation.metrics import AblationData
from qcontrol.studies.ablation.report import build_figure_spec, render_report, render_summary
from qcontrol.studies.formatting import split_header


class AblationResult(AblationData):
    """The result of `ablation`. See `AblationData` for its attributes."""

    def summary(self) -> str:
        """Return the best agent, and the metrics of every agent."""
        return render_summary(self)

    def plot(self) -> Figure:
        """Plot the smoothed returns with bands, and the fraction of seeds that have converged."""
        return build_figure_spec(self).create_figure()

    def _build_files(self) -> dict[str, str | bytes]:
        return {
            "results.csv": encode_csv(*split_header(self.build_all_rows())),
            "report.html": render_report(self),
        }
