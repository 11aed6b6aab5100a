fn main() {
    println!("cargo::rerun-if-changed=src/kernels.cpp");
    println!("cargo::rerun-if-changed=../../kernels-hip");
    cc::Build::new()
        .cpp(true)
        .cpp_link_stdlib(None)
        .std("c++20")
        // loom's panics unwind through the kernels.
        .flags(["-fno-exceptions", "-funwind-tables", "-fno-strict-aliasing"])
        .opt_level(0)
        .warnings(false)
        .include("../../kernels-hip")
        .file("src/kernels.cpp")
        .compile("kernels");
}
