//! Sockets to the server for Verdis's proxy. It can change in any release.
