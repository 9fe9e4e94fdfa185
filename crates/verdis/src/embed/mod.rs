//! Glue without I/O for front doors in other languages. It can change in any release.
