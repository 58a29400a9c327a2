"""From a Plan to something callable."""
