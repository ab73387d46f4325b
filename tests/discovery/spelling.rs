//! Printing and parsing, against libfabric's own spelling.

use crate::assert_fails;
use libfabric::{
    AddressFormat, AddressVectorType, Caps, EndpointType, Error, ErrorKind::InvalidInput, Limit,
    LinkState, Mode, MrMode, OpFlags, Order, ParameterType, PciAddress, ProgressModel, Protocol,
    ResourceManagement, ThreadingModel, TrafficClass, Version, sys,
};
use std::ffi::CStr;
use std::fmt::{Debug, Display};
use std::str::FromStr;

#[track_caller]
fn assert_spelt<T: FromStr<Err = Error> + Display + Debug + PartialEq>(
    value: T,
    name: &str,
    short: &str,
) {
    assert_eq!(value.to_string(), name);
    for text in [
        name,
        &name.to_lowercase(),
        &name.replace("FI_", ""),
        short,
        &format!(" {short} "),
    ] {
        assert_eq!(text.parse::<T>().unwrap(), value, "{text}");
    }
}

#[test]
fn names_parse_in_any_case_with_or_without_their_prefix() {
    assert_spelt(EndpointType::Rdm, "FI_EP_RDM", "rdm");
    assert_spelt(ThreadingModel::Safe, "FI_THREAD_SAFE", "Safe");
    assert_spelt(
        ProgressModel::ControlUnified,
        "FI_PROGRESS_CONTROL_UNIFIED",
        "control_unified",
    );
    assert_spelt(ResourceManagement::Enabled, "FI_RM_ENABLED", "enabled");
    assert_spelt(AddressVectorType::Table, "FI_AV_TABLE", "table");
    assert_spelt(LinkState::Up, "FI_LINK_UP", "up");
    assert_spelt(ParameterType::Size, "FI_PARAM_SIZE_T", "size_t");
    assert_spelt(
        AddressFormat::SOCKADDR_IN6,
        "FI_SOCKADDR_IN6",
        "sockaddr_in6",
    );
    assert_spelt(AddressFormat::EFA, "FI_ADDR_EFA", "efa");
    assert_spelt(Protocol::RXM, "FI_PROTO_RXM", "rxm");
    assert_spelt(
        TrafficClass::LOW_LATENCY,
        "FI_TC_LOW_LATENCY",
        "low_latency",
    );
    assert_spelt(Caps::MSG | Caps::TAGGED, "FI_MSG | FI_TAGGED", "tagged,msg");
    assert_spelt(Mode::CONTEXT2, "FI_CONTEXT2", "context2");
    assert_spelt(
        MrMode::LOCAL | MrMode::HMEM,
        "FI_MR_LOCAL | FI_MR_HMEM",
        "hmem local",
    );
    assert_spelt(Order::SAS, "FI_ORDER_SAS", "sas");
    assert_spelt(
        OpFlags::DELIVERY_COMPLETE,
        "FI_DELIVERY_COMPLETE",
        "delivery_complete",
    );
    assert_spelt(
        Limit::InjectSize,
        "tx_attr.inject_size",
        "FI_TX_ATTR.INJECT_SIZE",
    );
}

#[test]
fn values_without_a_name_survive_as_numbers() {
    assert_spelt(Caps::empty(), "0", "");
    assert_spelt(
        Caps::MSG | Caps::from_bits_retain(1 << 63),
        "FI_MSG | 0x8000000000000000",
        "0x8000000000000002",
    );
    assert_spelt(Protocol::from_raw(0x8000_0001), "0x80000001", "2147483649");
    assert_spelt(TrafficClass::from_dscp(46).unwrap(), "0x12e", "302");
    assert_eq!(
        Caps::all().to_string().parse::<Caps>().unwrap(),
        Caps::all()
    );
}

#[test]
fn bad_text_gets_advice() {
    assert_fails(
        "msg,taged".parse::<Caps>(),
        InvalidInput,
        "`taged` is not a capability; did you mean `tagged`?",
    );
    assert_fails(
        "stream".parse::<EndpointType>(),
        InvalidInput,
        "the choices are FI_EP_MSG, FI_EP_DGRAM, FI_EP_RDM",
    );
    assert_fails(
        "".parse::<EndpointType>(),
        InvalidInput,
        "is not an endpoint type",
    );
    assert_fails(
        "3".parse::<EndpointType>(),
        InvalidInput,
        "is not an endpoint type",
    );
    assert_fails(
        "é\n".parse::<ThreadingModel>(),
        InvalidInput,
        "`é\\n` is not a threading model",
    );
    assert_fails(
        "0x100000000".parse::<Protocol>(),
        InvalidInput,
        "too large for a protocol",
    );
    assert_fails(
        "tx_attr.injectsize".parse::<Limit>(),
        InvalidInput,
        "such as `tx_attr.inject_size`",
    );
    assert_fails(
        "msg,".repeat(1 << 20).parse::<Caps>(),
        InvalidInput,
        "the limit is 1024",
    );
    assert_fails(TrafficClass::from_dscp(64), InvalidInput, "at most 63");
    for text in ["", "1", "1.", "1.2.3", "1.65536", "-1.0"] {
        assert_fails(text.parse::<Version>(), InvalidInput, "is not a version");
    }
    for text in ["", "4f:00.0", "0000:100:00.0", "0000:4f:00", "0000:4g:00.0"] {
        assert_fails(
            text.parse::<PciAddress>(),
            InvalidInput,
            "is not a PCI address",
        );
    }
}

/// libfabric's name for a value of the C type `T`, if it has one.
fn c_name<T>(value: T, kind: sys::fi_type) -> Option<String> {
    let mut text = [0u8; 256];
    // SAFETY: the buffer is as long as is said, and callers give `kind` a value of the width that
    // it reads.
    unsafe {
        sys::fi_tostr_r(
            text.as_mut_ptr().cast(),
            text.len(),
            (&raw const value).cast(),
            kind,
        )
    };
    Some(
        CStr::from_bytes_until_nul(&text)
            .unwrap()
            .to_str()
            .unwrap()
            .to_owned(),
    )
    .filter(|name| name.starts_with("FI_"))
}

/// The numbers are written out in this crate, so they are checked against the library in use.
#[test]
fn every_value_that_the_library_names_has_that_name_here() {
    fn assert_agree<T: Display>(
        noun: &str,
        pairs: impl Iterator<Item = (Option<String>, T)>,
        except: &[&str],
    ) {
        let named: Vec<_> = pairs
            .filter_map(|(theirs, ours)| Some((theirs?, ours.to_string())))
            .collect();
        assert!(named.len() >= 3, "{noun}");
        let differing: Vec<_> = named
            .iter()
            .filter(|(c, ours)| c != ours && !except.contains(&c.as_str()))
            .collect();
        assert!(differing.is_empty(), "{noun}: {differing:?}");
    }
    let bits = || (0..64).map(|bit| 1u64 << bit);
    macro_rules! flags {
        ($set:ident, $kind:ident, $except:expr) => {
            let pairs = bits().map(|bit| (c_name(bit, sys::$kind), $set::from_bits_retain(bit)));
            assert_agree(stringify!($set), pairs, $except);
        };
    }
    // 2.0 gave the bit of the first another meaning. The second is a flag of completions, not a
    // capability.
    flags!(
        Caps,
        FI_TYPE_CAPS,
        &["FI_VARIABLE_MSG", "FI_REMOTE_CQ_DATA"]
    );
    flags!(Mode, FI_TYPE_MODE, &[]);
    flags!(Order, FI_TYPE_MSG_ORDER, &[]);
    // libfabric also names the flags of single calls, which cannot be an endpoint's defaults.
    let defaults = OpFlags::all()
        .iter_names()
        .map(|(_, flag)| (c_name(flag.bits(), sys::FI_TYPE_OP_FLAGS), flag));
    assert_agree("OpFlags", defaults, &[]);
    let modes = bits().take(31).map(|bit| {
        (
            c_name(bit as i32, sys::FI_TYPE_MR_MODE),
            MrMode::from_bits_retain(bit),
        )
    });
    assert_agree("MrMode", modes, &[]);
    assert_agree(
        "Protocol",
        (0..64).map(|raw| (c_name(raw, sys::FI_TYPE_PROTOCOL), Protocol::from_raw(raw))),
        &[],
    );
    let formats = (0..64).map(|raw| {
        (
            c_name(raw, sys::FI_TYPE_ADDR_FORMAT),
            AddressFormat::from_raw(raw),
        )
    });
    assert_agree("AddressFormat", formats, &[]);

    macro_rules! variants {
        ($kind:ident: $($variant:expr),*) => {$(
            assert_eq!(c_name($variant as u32, sys::$kind), Some($variant.to_string()));
        )*};
    }
    variants!(FI_TYPE_EP_TYPE: EndpointType::Msg, EndpointType::Dgram, EndpointType::Rdm);
    variants!(FI_TYPE_THREADING: ThreadingModel::Safe, ThreadingModel::Domain, ThreadingModel::Completion);
    variants!(FI_TYPE_PROGRESS: ProgressModel::Auto, ProgressModel::Manual);
    variants!(FI_TYPE_AV_TYPE: AddressVectorType::Map, AddressVectorType::Table);
}
