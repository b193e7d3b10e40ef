"""The training result: its data, saved schema, plots, diagnosis and public class."""
