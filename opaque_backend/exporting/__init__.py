"""A model as a Program that can be saved, loaded and handed to other tools."""
