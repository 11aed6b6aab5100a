//! What we use of other projects' headers: the structs listed here, and the values listed in
//! `hip.h` and `verbs.h`.

use std::error::Error;

use bindgen::Builder;
use bindgen::callbacks::{EnumVariantCustomBehavior, EnumVariantValue, ParseCallbacks};

use crate::rustfmt;

const IMPORTS: &str = "#![allow(non_camel_case_types, non_snake_case)]\n\nuse std::ffi::*;\n\n";

/// Makes each enum a plain integer type. A library may return values that its header lacks.
#[derive(Debug)]
struct NoVariants;

impl ParseCallbacks for NoVariants {
    fn enum_variant_behavior(
        &self,
        _: Option<&str>,
        _: &str,
        _: EnumVariantValue,
    ) -> Option<EnumVariantCustomBehavior> {
        Some(EnumVariantCustomBehavior::Hide)
    }
}

fn generate(builder: Builder, header: &str) -> Result<String, Box<dyn Error>> {
    let bindings = builder
        .header(header)
        .allowlist_file(header)
        .derive_debug(false)
        .parse_callbacks(Box::new(NoVariants))
        .generate()?;
    let code = rustfmt::format(&bindings.to_string())?;
    Ok(IMPORTS.to_owned() + &code.replace("::std::os::raw::", "").replace("::std::option::", ""))
}

pub fn hip(builder: Builder) -> Result<String, Box<dyn Error>> {
    let builder = builder
        .clang_arg("-D__HIP_PLATFORM_AMD__")
        .allowlist_type("hipMemAllocationProp|hipMemAccessDesc")
        // CUDA's structs have reserved bytes where these have padding.
        .explicit_padding(true)
        .derive_default(true)
        .no_default("hipMemLocation|hipMemAllocationProp|hipMemAccessDesc");
    generate(builder, "tests/bindings/hip.h")
}

pub fn verbs(builder: Builder) -> Result<String, Box<dyn Error>> {
    let mut builder = builder
        .allowlist_type("ibv_(context|qp|mr|wc|send_wr|recv_wr|async_event)")
        .allowlist_type("ibv_(port|qp|qp_init)_attr")
        // Their sizes depend on the architecture.
        .opaque_type("pthread_.*")
        .blocklist_type("pthread_.*")
        .raw_line("use libc::{pthread_cond_t, pthread_mutex_t};");
    // These are only ever pointed to, so their fields are left out.
    for name in ["ah", "cq", "device", "device_attr", "mw", "mw_bind", "pd", "srq", "wq"] {
        let name = format!("ibv_{name}");
        builder = builder
            .raw_line(format!("pub type {name} = c_void;"))
            .opaque_type(&name)
            .blocklist_type(&name);
    }
    generate(builder, "tests/bindings/verbs.h")
}
