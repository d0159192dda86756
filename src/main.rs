//! The `baton` binary.

/// It takes about a tenth less memory than glibc's with many streams open.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    baton::main()
}
