//! The `verdis` command.

fn main() -> std::process::ExitCode {
    verdis_cli::main(std::env::args_os().collect()).into()
}
