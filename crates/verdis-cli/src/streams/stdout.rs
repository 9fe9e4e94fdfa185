//! Whether there is anyone to take what is written to stdout.

/// Rust replaces a closed stdout with /dev/null before `main`, so writing to it succeeds. That one is
/// open for reading too, and the one from a shell's `> /dev/null` is not.
#[cfg(unix)]
pub(crate) fn is_closed() -> bool {
    use std::io::Read;

    use same_file::Handle;

    let (Ok(stdout), Ok(null)) = (Handle::stdout(), Handle::from_path("/dev/null")) else {
        return false;
    };
    stdout == null && stdout.as_file().read(&mut [0]).is_ok()
}

#[cfg(not(unix))]
pub(crate) fn is_closed() -> bool {
    false
}
