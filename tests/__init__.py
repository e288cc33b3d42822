# A real package, since tosa-tools installs one named `tests` too.
