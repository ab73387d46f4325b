//! Hosts and ports, as people write them.

/// Splits `host`, `host:80`, `::1`, `[::1]` or `[::1]:80`. Anything else is a host as it stands.
pub(crate) fn split_port(text: &str) -> (&str, Option<&str>) {
    let text = text.trim();
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port))
            if !port.is_empty()
                && port.bytes().all(|byte| byte.is_ascii_digit())
                && (!host.contains(':') || host.starts_with('[') && host.ends_with(']')) =>
        {
            (host, Some(port))
        }
        _ => (text, None),
    };
    let bare = host
        .strip_prefix('[')
        .and_then(|rest| rest.strip_suffix(']'));
    (bare.unwrap_or(host), port)
}
