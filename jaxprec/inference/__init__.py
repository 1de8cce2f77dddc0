"""What is done with a trained model: export and scoring."""
