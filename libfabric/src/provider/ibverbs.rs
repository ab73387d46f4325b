//! What libibverbs and libefa know, and libfabric does not pass on. They are looked up among the
//! libraries that are loaded already, so nothing links to them.
#![allow(unsafe_code)]

use crate::{
    error::{Error, Result},
    ffi::c_text,
    os::process::PerProcess,
};
use std::{
    ffi::{CStr, c_char, c_int, c_void},
    sync::OnceLock,
};

/// The function `$name` of type `$type`, if it is loaded.
macro_rules! function {
    ($name:literal: $type:ty) => {
        // SAFETY: this is the function's signature in every rdma-core, and a null pointer becomes
        // `None`.
        unsafe {
            std::mem::transmute::<*mut std::ffi::c_void, Option<$type>>(
                $crate::provider::ibverbs::symbol($name),
            )
        }
    };
}
pub(crate) use function;

pub(crate) fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the name is terminated.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

/// `enum ibv_fork_status`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ForkSupport {
    Disabled,
    Enabled,
    Unneeded,
}

/// The kernel's version does not tell. `None` before rdma-core 35.
pub(crate) fn fork_support() -> Option<ForkSupport> {
    function!(c"ibv_is_fork_initialized": extern "C" fn() -> c_int).map(|query| match query() {
        1 => ForkSupport::Enabled,
        2 => ForkSupport::Unneeded,
        _ => ForkSupport::Disabled,
    })
}

pub(crate) fn enable_fork_support() -> Result<()> {
    let enable = function!(c"ibv_fork_init": extern "C" fn() -> c_int);
    let enable = enable.ok_or_else(|| Error::unsupported("libibverbs is not loaded"))?;
    crate::error::check("ibv_fork_init", enable())
}

/// Which remote accesses an EFA device carries out itself. The provider emulates the others with
/// messages.
#[doc(alias = "efadv_query_device")]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Rdma {
    /// It reads a peer's memory.
    pub read: bool,
    /// It writes a peer's memory.
    pub write: bool,
    /// A write's immediate data takes no receive.
    pub unsolicited_write: bool,
}

/// `struct efadv_device_attr`, which is extended at its end.
#[repr(C)]
#[derive(Default)]
struct DeviceAttributes {
    queue_limits: [u64; 3],
    caps: u32,
    longest_rdma: u32,
}

/// The abilities of the EFA device called `name`, if there is one. Asking does not initialise
/// libfabric.
pub fn efa_rdma(name: &str) -> Option<Rdma> {
    efa_devices()
        .iter()
        .find(|device| device.name == name)
        .map(|device| device.rdma)
}

/// Whether the endpoint with this address is on an EFA device of this host.
pub(crate) fn is_efa_neighbour(address: &[u8]) -> bool {
    efa_devices()
        .iter()
        .filter_map(|device| device.gid)
        .any(|gid| address.starts_with(bytemuck::bytes_of(&gid)))
}

pub(crate) struct Device {
    pub(crate) name: String,
    pub(crate) rdma: Rdma,
    gid: Option<[u64; 2]>,
}

pub(crate) fn efa_devices() -> &'static [Device] {
    static DEVICES: PerProcess<OnceLock<Vec<Device>>> = PerProcess::new();
    DEVICES.get().map_or(&[], |devices| {
        devices.get_or_init(|| query_devices().unwrap_or_default())
    })
}

/// Any of libibverbs' objects.
pub(crate) type Object = *mut c_void;

/// Opens each device that `is_wanted`, and gives its name and its context, which is the caller's to
/// close.
pub(crate) fn open_devices(is_wanted: impl Fn(&str) -> bool) -> Option<Vec<(String, Object)>> {
    let list = function!(c"ibv_get_device_list": unsafe extern "C" fn(*mut c_int) -> *mut Object)?;
    let free_list = function!(c"ibv_free_device_list": unsafe extern "C" fn(*mut Object))?;
    let name = function!(c"ibv_get_device_name": unsafe extern "C" fn(Object) -> *const c_char)?;
    let open = function!(c"ibv_open_device": unsafe extern "C" fn(Object) -> Object)?;
    let mut count = 0;
    // SAFETY: a list that is not null has `count` devices, and is freed after they are opened.
    unsafe {
        let open = |&device: &Object| {
            let name = c_text::copy(name(device)).filter(|name| is_wanted(name))?;
            Some((name, open(device))).filter(|(_, context)| !context.is_null())
        };
        let devices = Some(list(&mut count)).filter(|devices| !devices.is_null())?;
        let opened = std::slice::from_raw_parts(devices, count as usize)
            .iter()
            .filter_map(open)
            .collect();
        free_list(devices);
        Some(opened)
    }
}

fn query_devices() -> Option<Vec<Device>> {
    let close = function!(c"ibv_close_device": unsafe extern "C" fn(Object) -> c_int)?;
    let query = function!(c"efadv_query_device": unsafe extern "C" fn(Object, *mut DeviceAttributes, u32) -> c_int)?;
    let query_gid = function!(c"ibv_query_gid": unsafe extern "C" fn(Object, u8, c_int, *mut [u64; 2]) -> c_int)?;
    let describe = |(name, context)| {
        let mut attributes = DeviceAttributes::default();
        let mut gid = [0; 2];
        // SAFETY: the device is open until the last call, and the query refuses other vendors'
        // devices.
        let (code, has_gid) = unsafe {
            let code = query(
                context,
                &mut attributes,
                size_of::<DeviceAttributes>() as u32,
            );
            let has_gid = query_gid(context, 1, 0, &mut gid) == 0;
            close(context);
            (code, has_gid)
        };
        let [read, write, unsolicited_write] = [0, 3, 4].map(|bit| attributes.caps >> bit & 1 == 1);
        (code == 0).then_some(Device {
            name,
            rdma: Rdma {
                read,
                write,
                unsolicited_write,
            },
            gid: has_gid.then_some(gid),
        })
    };
    Some(
        open_devices(|_| true)?
            .into_iter()
            .filter_map(describe)
            .collect(),
    )
}

/// The fewest completions that a queue can hold, among the devices that are not EFA's.
pub(super) fn shortest_queue() -> Option<usize> {
    /// The place of `max_cqe` in `struct ibv_device_attr`, which has 232 bytes.
    const MAX_CQE: usize = 132 / size_of::<c_int>();
    let close = function!(c"ibv_close_device": unsafe extern "C" fn(Object) -> c_int)?;
    let query =
        function!(c"ibv_query_device": unsafe extern "C" fn(Object, *mut [u64; 29]) -> c_int)?;
    let limit = |(_, context)| {
        let mut attributes = [0; 29];
        // SAFETY: the device is open until the last call, and the array has room for its
        // attributes.
        let code = unsafe {
            let code = query(context, &mut attributes);
            close(context);
            code
        };
        (code == 0).then(|| bytemuck::cast_slice::<_, c_int>(&attributes)[MAX_CQE] as usize)
    };
    open_devices(|name| efa_rdma(name).is_none())?
        .into_iter()
        .filter_map(limit)
        .min()
}
