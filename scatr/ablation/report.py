"""Writing a study's table and plot, from the runs finished so far."""

from scatr.ablation.plot import plot_results
from scatr.ablation.results import read_results
from scatr.ablation.study import Study
from scatr.ablation.table import csv_table, markdown_table
from scatr.files import write_atomically


def write_report(study: Study) -> str:
    """-> the text to print."""
    results = read_results(study)
    markdown, csv, plot = (study.out / "results" / f"{study.grid.name}.{end}" for end in ("md", "csv", "png"))
    table = markdown_table(results)
    write_atomically(markdown, table.encode())
    write_atomically(csv, csv_table(results).encode())
    plot_results(plot, results)
    return f"\n{table}\nWrote {markdown}, {csv.name} and {plot.name}"
