//! The `baton` binary.

fn main() -> std::process::ExitCode {
    baton::main()
}
