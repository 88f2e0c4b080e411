search: false  # These pages are for contributors
