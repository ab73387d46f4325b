//! The `serde` feature.

use crate::assert_contains;
use libfabric::{Caps, EndpointType, Hints, Limit, MrMode, PciAddress, Protocol, Version, sys};
use serde_json::{from_value, json, to_value};
use std::ffi::CStr;

#[test]
fn values_are_their_names_and_flags_are_lists() {
    let pci = PciAddress::new(0, 0x4f, 0, 1);
    let values = (
        EndpointType::Rdm,
        Caps::MSG | Caps::RMA,
        MrMode::empty(),
        Protocol::from_raw(99),
        pci,
    );
    let values = (values, Limit::KeySize, Version::new(1, 20));
    let text = json!([
        [
            "FI_EP_RDM",
            ["FI_MSG", "FI_RMA"],
            [],
            "0x63",
            "0000:4f:00.1"
        ],
        "domain_attr.mr_key_size",
        "1.20"
    ]);
    assert_eq!(to_value(values).unwrap(), text);
    assert_eq!(Some(values), from_value(text).ok());
}

#[test]
fn a_configuration_may_spell_them_loosely() {
    for text in [json!("msg|rma"), json!(["Msg", "fi_rma"])] {
        assert_eq!(from_value::<Caps>(text).unwrap(), Caps::MSG | Caps::RMA);
    }
    assert_contains(
        from_value::<Caps>(json!(["taged"])).unwrap_err(),
        "did you mean `tagged`?",
    );
    assert_contains(
        from_value::<Caps>(json!(true)).unwrap_err(),
        "flags, as a list or a string",
    );
}

/// Against `fi_tostr`, which is what `fi_info -v` prints.
#[test]
fn an_info_has_every_attribute_that_libfabric_prints() {
    for info in Hints::new().loopback().query().unwrap() {
        let ours = to_value(&info).unwrap();
        let mut text = vec![0u8; 16 << 10];
        // SAFETY: the buffer is as long as is said, and `info` keeps the structure alive.
        unsafe {
            sys::fi_tostr_r(
                text.as_mut_ptr().cast(),
                text.len(),
                info.as_raw().cast(),
                sys::FI_TYPE_INFO,
            )
        };
        let mut group = &ours;
        let mut numbers = 0;
        for line in CStr::from_bytes_until_nul(&text)
            .unwrap()
            .to_str()
            .unwrap()
            .lines()
            .skip(1)
        {
            let (name, value) = line.trim().split_once(':').unwrap();
            if let Some(attributes) = name.strip_prefix("fi_").and_then(|name| ours.get(name)) {
                group = attributes;
                continue;
            }
            let name = match name {
                "src_addrlen" | "dest_addrlen" | "handle" | "domain" => continue,
                // No provider on loopback has a device; `matches` covers those.
                "nic" => break,
                "progress" => "data_progress",
                name => name,
            };
            let field = group
                .get(name)
                .unwrap_or_else(|| panic!("{info} lacks {line}"));
            if let (Some(field), Ok(value)) = (field.as_u64(), value.trim().parse::<u64>()) {
                assert_eq!(field, value, "{info}: {name}");
                numbers += 1;
            }
        }
        assert!(numbers > 20, "{info}");
    }
}
