"""The controller for other tools. Each export is derived from the controller's own step."""
