"""The passes on `tf.*` ops that importing, preparing and exporting a model use."""
