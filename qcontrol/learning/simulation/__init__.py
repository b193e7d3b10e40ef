"""Plants and Gymnasium environments, prepared for the compiled loops."""
