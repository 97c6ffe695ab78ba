"""Text, plots and the interactive viewer."""
