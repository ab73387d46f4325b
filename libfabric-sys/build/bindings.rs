//! Generates the Rust declarations, and C wrappers for the static inline functions.

use bindgen::callbacks::{IntKind, ParseCallbacks};
use std::{fs, panic, path::Path};

/// Each is used where the installed version has it.
const HEADERS: [&str; 16] = [
    "fabric.h",
    "fi_errno.h",
    "fi_domain.h",
    "fi_endpoint.h",
    "fi_eq.h",
    "fi_cm.h",
    "fi_rma.h",
    "fi_tagged.h",
    "fi_atomic.h",
    "fi_collective.h",
    "fi_trigger.h",
    "fi_ext.h",
    "fi_ext_efa.h",
    "fi_profile.h",
    "fi_xpu.h",
    "providers/fi_peer.h",
];

/// What the headers use without defining it. 2.0 removed `container_of`, which `fi_profile.h` still
/// needs.
const PRELUDE: &str = "#include <stdbool.h>
#include <stddef.h>
#define container_of(ptr, type, field) ((type *)((char *)(ptr) - offsetof(type, field)))
";

/// Anonymous enums, each named by a member, and the type of the parameter or field that takes its
/// values.
const ANONYMOUS_ENUMS: [(&str, &str); 6] = [
    ("FI_EOTHER", "i32"),
    ("FI_GETFIDFLAG", "i32"),
    ("FI_OPT_ENDPOINT", "i32"),
    ("FI_OPT_MIN_MULTI_RECV", "i32"),
    ("FI_HMEM_P2P_ENABLED", "i32"),
    ("FI_CLASS_UNSPEC", "usize"),
];

/// Writes `bindings.rs`, `libfabric.h` and `inline.c` into `out_dir`.
pub fn generate(include_dir: &Path, out_dir: &Path) -> Result<(), String> {
    let mut includes = String::from(PRELUDE);
    for name in HEADERS {
        let path = include_dir.join("rdma").join(name);
        if path.exists() {
            println!("cargo::rerun-if-changed={}", path.display());
            includes += &format!("#include <rdma/{name}>\n");
        }
    }
    let header = out_dir.join("libfabric.h");
    write(&header, &includes)?;

    // bindgen reports a missing libclang by panicking.
    let generated = panic::catch_unwind(|| declarations(&header, include_dir, out_dir)).map_err(|_| {
        "bindgen could not run; it needs libclang. Install it with `apt install libclang-dev` or \
         `dnf install clang-devel`, or set LIBCLANG_PATH to the folder that holds it."
    })?;
    let mut source =
        generated.map_err(|error| format!("libfabric's headers could not be read: {error}"))?;
    for (member, integer) in ANONYMOUS_ENUMS {
        source = retype(&source, member, integer)
            .ok_or_else(|| format!("libfabric's headers lack {member}."))?;
    }
    // Newer headers make this member of an enum a macro for another, which bindgen cannot evaluate.
    if !source.contains("FI_EP_SOCK_STREAM") {
        source += "\npub const FI_EP_SOCK_STREAM: fi_ep_type = FI_EP_UNSPEC;\n";
    }
    write(&out_dir.join("bindings.rs"), &source)
}

fn declarations(
    header: &Path,
    include_dir: &Path,
    out_dir: &Path,
) -> Result<String, bindgen::BindgenError> {
    bindgen::builder()
        .header(header.to_string_lossy())
        .clang_arg(format!("-I{}", include_dir.display()))
        .allowlist_file(r".*/rdma/(fabric|(providers/)?fi_\w+)\.h")
        .rust_target(bindgen::RustTarget::stable(85, 0).unwrap_or_default())
        .rust_edition(bindgen::RustEdition::Edition2024)
        .use_core()
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_cstr(true)
        .generate_comments(false)
        .wrap_unsafe_ops(true)
        .wrap_static_fns(true)
        .wrap_static_fns_path(out_dir.join("inline"))
        .wrap_static_fns_suffix("__libfabric_sys")
        .parse_callbacks(Box::new(MacroTypes))
        .generate()
        .map(|bindings| bindings.to_string())
}

/// Makes the enum that holds `member` an alias of `integer`. The source may or may not have been
/// formatted.
fn retype(source: &str, member: &str, integer: &str) -> Option<String> {
    let (_, declaration) = source.split_once(&format!("pub const {member}"))?;
    let alias = declaration.split([':', '=']).nth(1)?.trim();
    let (before, definition) = source.split_once(&format!("pub type {alias} ="))?;
    Some(format!(
        "{before}pub type {alias} = {integer};{}",
        definition.split_once(';')?.1
    ))
}

fn write(path: &Path, text: &str) -> Result<(), String> {
    fs::write(path, text).map_err(|error| format!("{}: {error}", path.display()))
}

/// Types each macro by its use. Left alone, bindgen goes by its value, and gives flags of one word
/// two widths.
#[derive(Debug)]
struct MacroTypes;

impl ParseCallbacks for MacroTypes {
    fn int_macro(&self, name: &str, _value: i64) -> Option<IntKind> {
        let name = name.strip_prefix("FI_")?;
        let is_error = name.starts_with('E') && !name.contains('_') && name != "EVENT";
        let is_mr_mode = name
            .strip_prefix("MR_")
            .is_some_and(|mode| !matches!(mode, "DMABUF" | "SINGLE_USE"));
        Some(match name {
            "SUCCESS" | "ERRNO_OFFSET" => IntKind::I32,
            _ if is_error || is_mr_mode || name.starts_with("PROV_SPECIFIC_") => IntKind::I32,
            "PROV_SPECIFIC" | "COLLECTIVE_OFFSET" => IntKind::U32,
            _ if name.ends_with("_VERSION") => IntKind::U32,
            _ => IntKind::U64,
        })
    }
}
