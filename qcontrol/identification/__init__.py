"""System identification: process models with dead time, fitted to a log."""
