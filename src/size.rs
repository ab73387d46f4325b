//! Numbers of bytes, as people type and read them.

/// The longest message that the tool sends: 1 GiB.
pub const LARGEST: usize = 1 << 30;

/// Reads `4096`, `64k`, `1.5m` or `4MiB`, in any letter case. As for `dd`, `kB`, `MB` and `GB` are
/// powers of 1000.
pub fn parse(text: &str) -> Result<usize, String> {
    let text = text.trim();
    let (number, unit) = text.split_at(
        text.find(|c: char| !c.is_ascii_digit() && c != '.')
            .unwrap_or(text.len()),
    );
    let expected = || "expected a number of bytes, such as 4096, 64k or 4MiB".to_owned();
    let scale = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "ki" | "kib" => 1 << 10,
        "m" | "mi" | "mib" => 1 << 20,
        "g" | "gi" | "gib" => 1 << 30,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        _ => return Err(expected()),
    };
    let bytes = number.parse::<f64>().map_err(|_| expected())? * f64::from(scale);
    if bytes > LARGEST as f64 {
        return Err(format!("a message has at most {}", show(LARGEST)));
    }
    // The tolerance is for decimal fractions, which a float cannot hold exactly.
    if (bytes - bytes.round()).abs() > 1e-6 {
        return Err("that is not a whole number of bytes".into());
    }
    Ok(bytes.round() as usize)
}

/// In the largest unit that shows it exactly.
pub fn show(bytes: usize) -> String {
    let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|(shift, _)| bytes % (1 << shift) == 0);
    match unit {
        // Providers write "no limit" as the largest number, less their header.
        _ if bytes >= usize::MAX / 4 => "unlimited".into(),
        Some((shift, unit)) if bytes > 0 => format!("{} {unit}", bytes >> shift),
        _ => format!("{bytes} B"),
    }
}

#[test]
fn sizes_read_as_people_type_them() {
    let typed = [
        "0", "64k", "64K", "4MiB", "4 mib", "1.5k", "1.1kB", "2MB", "1g", "7B",
    ];
    assert_eq!(
        typed.map(parse),
        [
            0,
            65536,
            65536,
            4 << 20,
            4 << 20,
            1536,
            1100,
            2_000_000,
            1 << 30,
            7
        ]
        .map(Ok)
    );
    for bad in [
        "",
        "k",
        "-1",
        "1.5",
        "1..2",
        "4 bytes",
        "1e3",
        "2g",
        "99999999999999999999999",
        "٤",
    ] {
        assert!(parse(bad).is_err(), "{bad}");
    }
}
