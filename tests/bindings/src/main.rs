//! Usage: oxccl-bindings kernel|verbs|hip [CLANG_FLAG...]
//!
//! Prints one set of Rust declarations. `make bindings` runs it in the repository's root.

mod kernel;
mod rustfmt;
mod vendor;

use bindgen::{Builder, Formatter};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let name = arguments.next().unwrap_or_default();
    let builder = Builder::default()
        .clang_args(arguments)
        .generate_comments(false)
        .layout_tests(false)
        .disable_header_comment()
        .formatter(Formatter::None);
    let (source, code) = match name.as_str() {
        "kernel" => (kernel::HEADER, kernel::generate(builder)?),
        "verbs" => ("libibverbs' header", vendor::verbs(builder)?),
        "hip" => ("AMD's headers", vendor::hip(builder)?),
        _ => return Err("usage: oxccl-bindings kernel|verbs|hip [CLANG_FLAG...]".into()),
    };
    println!("//! Generated from {source} by `make bindings`. Do not edit.\n");
    print!("{}", rustfmt::format(&code)?);
    Ok(())
}
