"""Callbacks for training frameworks, one module each."""
