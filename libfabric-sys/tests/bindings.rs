//! The bindings against the headers that they came from, and against the library.

use libfabric_sys::*;
use std::ffi::{CStr, c_void};
use std::io::Write;
use std::process::{Command, Stdio};
use std::{env, fs, ptr};

const GENERATED: &str = include_str!(concat!(env!("OUT_DIR"), "/bindings.rs"));
const WRITTEN: &str = include_str!("../src/lib.rs");
const INCLUDES: &str = include_str!(concat!(env!("OUT_DIR"), "/libfabric.h"));
const INCLUDE_DIR: &str = env!("LIBFABRIC_SYS_INCLUDE_DIR");

/// What the C compiler prints for libfabric's headers followed by `source`.
fn compile(options: &[&str], source: &str) -> String {
    let mut command = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    command
        .args(["-I", INCLUDE_DIR, "-w", "-xc", "-"])
        .args(options)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped());
    let mut compiler = command.spawn().unwrap();
    compiler
        .stdin
        .take()
        .unwrap()
        .write_all([INCLUDES, source].concat().as_bytes())
        .unwrap();
    let output = compiler.wait_with_output().unwrap();
    assert!(output.status.success());
    String::from_utf8(output.stdout).unwrap()
}

fn words(text: &str) -> impl DoubleEndedIterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty())
}

/// Those of `names` that the crate does not declare with `keyword`.
fn missing<'a>(keyword: &str, names: &[&'a str]) -> Vec<&'a str> {
    let source: Vec<_> = words(GENERATED).chain(words(WRITTEN)).collect();
    let declared: Vec<_> = source
        .windows(2)
        .filter(|pair| pair[0] == keyword)
        .map(|pair| pair[1])
        .collect();
    names
        .iter()
        .copied()
        .filter(|name| !declared.contains(name))
        .collect()
}

#[test]
fn the_library_is_the_expected_one() {
    // SAFETY: `fi_version` takes nothing and returns a constant.
    let version = unsafe { fi_version() };
    assert!(version >= FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION));
    if let Ok(expected) = env::var("EXPECT_LIBFABRIC") {
        assert_eq!(
            format!("{}.{}", FI_MAJOR(version), FI_MINOR(version)),
            expected
        );
    }
}

#[test]
fn the_optional_headers_are_bound() {
    for header in ["fi_ext.h", "fi_collective.h", "fi_trigger.h"] {
        assert!(INCLUDES.contains(header), "{header}");
    }
    let has_efa = fs::exists(format!("{INCLUDE_DIR}/rdma/fi_ext_efa.h")).unwrap();
    assert_eq!(INCLUDES.contains("fi_ext_efa.h"), has_efa);
}

#[test]
fn every_inline_function_is_declared_and_wrapped() {
    let source = compile(&["-E", "-P"], "");
    let heads = source
        .split("static inline")
        .skip(1)
        .map(|text| text.split_once('(').unwrap().0);
    let names: Vec<_> = heads
        .filter_map(|head| words(head).next_back())
        .filter(|name| name.starts_with("fi_"))
        .collect();
    assert!(
        names.len() > 100 && names.contains(&"fi_allreduce"),
        "{names:?}"
    );
    assert_eq!(missing("fn", &names), [""; 0]);
    let wrappers = include_str!(concat!(env!("OUT_DIR"), "/inline.c"));
    for name in names {
        assert!(
            wrappers.contains(&format!("{name}__libfabric_sys(")),
            "{name}"
        );
    }
}

/// The table may also list the functions of newer headers.
#[test]
fn the_manual_gives_every_function_one_row() {
    let page = include_str!("../../docs/coming-from-c.md");
    let rows = page.lines().filter_map(|line| {
        line.strip_prefix("| `")?
            .strip_suffix(" |")?
            .split_once(" | ")
    });
    let listed: Vec<_> = rows.flat_map(|(names, _)| words(names)).collect();
    let source: Vec<_> = words(GENERATED).collect();
    let functions = source
        .windows(2)
        .filter(|pair| pair[0] == "fn" && pair[1].starts_with("fi_"))
        .map(|pair| pair[1]);
    let mut functions: Vec<_> = functions.collect();
    assert!(functions.len() > 150, "{functions:?}");
    functions.retain(|function| listed.iter().filter(|name| *name == function).count() != 1);
    assert_eq!(functions, [""; 0]);
}

#[test]
fn every_constant_macro_is_declared() {
    let source = compile(&["-E", "-dM"], "");
    let definitions = source
        .lines()
        .filter_map(|line| line.strip_prefix("#define ")?.split_once(' '));
    let constants = definitions.filter(|(name, value)| {
        name.starts_with("FI_") && !name.contains('(') && !value.is_empty()
    });
    let names: Vec<_> = constants
        .filter(|(_, value)| !value.contains("__attribute__"))
        .map(|(name, _)| name)
        .collect();
    assert!(names.len() > 150, "{names:?}");
    assert_eq!(missing("const", &names), [""; 0]);
}

#[test]
fn the_macros_written_in_rust_have_the_values_that_c_gives_them() {
    macro_rules! checks {
        ($($name:ident),*) => {[$(
            format!("#ifdef {0}\n_Static_assert({0} == {1}ULL, \"{0}\");\n#endif\n", stringify!($name), $name)
        ),*].concat()};
    }
    let mut source = checks!(
        FI_ADDR_UNSPEC,
        FI_ADDR_NOTAVAIL,
        FI_KEY_NOTAVAIL,
        FI_SHARED_CONTEXT,
        FI_AV_AUTH_KEY
    );
    source += &checks!(
        FI_MPI_IGNORE_TAG,
        FI_MPI_IGNORE_PAYLOAD,
        FI_MR_UNSPEC,
        FI_MR_BASIC,
        FI_MR_SCALABLE
    );
    source += &checks!(
        FI_ORDER_NONE,
        FI_ORDER_STRICT,
        FI_ORDER_DATA,
        FI_LOCAL_MR,
        FI_REG_MR
    );
    source += &format!(
        "_Static_assert(FI_VERSION(2, 6) == {}, \"FI_VERSION\");",
        FI_VERSION(2, 6)
    );
    compile(&["-fsyntax-only"], &source);
    assert_eq!(
        (FI_MAJOR(FI_VERSION(1, 22)), FI_MINOR(FI_VERSION(1, 22))),
        (1, 22)
    );
}

/// Most of this is checked by compiling it.
#[test]
fn constants_have_the_type_of_the_field_that_takes_them() {
    let flags: [u64; 8] = [
        FI_MSG,
        FI_DIRECTED_RECV,
        FI_COMPLETION,
        FI_EVENT,
        FI_MORE,
        FI_CONTEXT,
        FI_ORDER_SAS,
        FI_ORDER_RMA_RAR,
    ];
    assert_eq!(
        flags.map(u64::trailing_zeros),
        [1, 59, 24, 24, 18, 59, 8, 32]
    );
    let errors: [i32; 4] = [FI_SUCCESS, FI_EAGAIN, FI_EOTHER, FI_ETRUNC];
    assert_eq!(errors, [0, 11, 256, 265]);
    let _: [i32; 4] = [
        FI_ENABLE,
        FI_GETWAIT,
        FI_OPT_ENDPOINT,
        FI_OPT_MIN_MULTI_RECV,
    ];
    let _ = fi_domain_attr {
        mr_mode: FI_MR_LOCAL | FI_MR_HMEM | FI_MR_BASIC,
        ..Default::default()
    };
    let _ = fid {
        fclass: FI_CLASS_EP,
        ..Default::default()
    };
    // An enum is an integer, and so can hold what a newer library returns.
    let _ = fi_ep_attr {
        type_: FI_EP_RDM + 100,
        ..Default::default()
    };
}

#[test]
fn an_inline_function_passes_its_arguments_to_the_provider() {
    unsafe extern "C" fn inject(
        _: *mut fid_ep,
        _: *const c_void,
        len: usize,
        peer: fi_addr_t,
        tag: u64,
    ) -> isize {
        if (peer, tag) == (FI_ADDR_UNSPEC, 1 << 63) {
            -(len as isize)
        } else {
            0
        }
    }
    let mut operations = fi_ops_tagged {
        inject: Some(inject),
        ..Default::default()
    };
    let mut endpoint = fid_ep {
        tagged: &mut operations,
        ..Default::default()
    };
    assert_eq!(
        // SAFETY: the function reads only the one entry of the table, which is set and follows no
        // pointer.
        unsafe { fi_tinject(&mut endpoint, ptr::null(), 42, FI_ADDR_UNSPEC, 1 << 63) },
        -42
    );
}

#[test]
fn inline_functions_open_and_close_real_objects() {
    let version = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION);
    let (mut info, mut fabric, mut domain, mut queue) = (
        ptr::null_mut(),
        ptr::null_mut(),
        ptr::null_mut(),
        ptr::null_mut(),
    );
    // SAFETY: each object is checked to be open before it is used, and is closed before its parent.
    // The hints give the provider's name back before they are freed.
    unsafe {
        let hints = fi_allocinfo();
        (*(*hints).fabric_attr).prov_name = c"tcp".as_ptr().cast_mut();
        (*(*hints).ep_attr).type_ = FI_EP_MSG;
        assert_eq!(
            fi_getinfo(
                version,
                c"127.0.0.1".as_ptr(),
                ptr::null(),
                FI_SOURCE,
                hints,
                &mut info
            ),
            0
        );
        (*(*hints).fabric_attr).prov_name = ptr::null_mut();
        fi_freeinfo(hints);
        assert_eq!(CStr::from_ptr((*(*info).fabric_attr).prov_name), c"tcp");

        assert_eq!(
            fi_fabric((*info).fabric_attr, &mut fabric, ptr::null_mut()),
            0
        );
        assert_eq!(fi_domain(fabric, info, &mut domain, ptr::null_mut()), 0);
        let mut attributes = fi_cq_attr {
            format: FI_CQ_FORMAT_CONTEXT,
            ..Default::default()
        };
        assert_eq!(
            fi_cq_open(domain, &mut attributes, &mut queue, ptr::null_mut()),
            0
        );
        let mut entry = fi_cq_entry::default();
        assert_eq!(
            fi_cq_read(queue, (&raw mut entry).cast(), 1),
            -FI_EAGAIN as isize
        );
        for object in [
            &raw mut (*queue).fid,
            &raw mut (*domain).fid,
            &raw mut (*fabric).fid,
        ] {
            assert_eq!(fi_close(object), 0);
        }
        fi_freeinfo(info);
    }
}
