"""Keep the original of each file that the script changes. ``runner/script_files.py`` puts them back."""
