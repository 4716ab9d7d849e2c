"""What every other part uses: names, settings, the guard and background threads."""
