"""The native pools beside other pools."""
