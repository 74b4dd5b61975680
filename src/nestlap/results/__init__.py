"""What a fit can be asked: tables, predictions, criticism, plots and storage."""
