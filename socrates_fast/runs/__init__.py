"""What is done with a trained model: its run folder, and comparing, predicting and exporting."""
