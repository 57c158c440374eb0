"""Reading finished runs: statistics, figures, the HTML report and videos."""
