fn main() {
    println!("cargo::rerun-if-changed=src/import/logger.c");
    cc::Build::new().file("src/import/logger.c").compile("oxccl_net_logger");
}
