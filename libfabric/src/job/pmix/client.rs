//! The few calls of `libpmix` that a job needs, as the PMIx standard's ABI has fixed them since
//! version 2.
//!
//! Each may block, and each may be made from any thread.
#![allow(unsafe_code)]

use crate::{Error, ErrorKind, Result};
use libloading::Library;
use std::ffi::{CStr, c_char, c_int};
use std::{mem::ManuallyDrop, ptr, slice};

const LIBRARY: &str = "libpmix.so.2";

const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_UINT16: u16 = 13;
const TYPE_UINT32: u16 = 14;
const TYPE_BYTE_OBJECT: u16 = 27;

type Status = c_int;
const ERR_TIMEOUT: Status = -24;
const ERR_UNREACH: Status = -25;
const ERR_PARTIAL_SUCCESS: Status = -52;
const ERR_LOST_CONNECTION: Status = -61;

/// `pmix_key_t`; always terminated.
#[repr(transparent)]
struct Key([u8; 512]);

impl Key {
    fn new(text: &str) -> Self {
        let mut key = [0; 512];
        for (slot, byte) in key[..511].iter_mut().zip(text.bytes()) {
            *slot = byte;
        }
        Self(key)
    }
}

/// `pmix_proc_t`
#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

impl Process {
    const BLANK: Self = Self {
        namespace: [0; 256],
        rank: 0,
    };
}

/// `pmix_value_t`
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    uint16: u16,
    uint32: u32,
    bytes: ByteObject,
    /// The members that give C's union its size and alignment.
    widest: [usize; 3],
    time: libc::timeval,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ByteObject {
    start: *mut u8,
    len: usize,
}

/// `pmix_info_t`
#[repr(C)]
struct Info {
    key: Key,
    flags: u32,
    value: Value,
}

impl Info {
    fn flag(key: &str) -> Self {
        Self {
            key: Key::new(key),
            flags: 0,
            value: Value {
                kind: TYPE_BOOL,
                data: Data { flag: true },
            },
        }
    }
}

/// `pmix_pdata_t`
#[repr(C)]
struct Published {
    publisher: Process,
    key: Key,
    value: Value,
}

#[derive(Clone, Copy)]
struct Functions {
    init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> Status,
    finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    put: unsafe extern "C" fn(u8, *const Key, *mut Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> Status,
    get: unsafe extern "C" fn(
        *const Process,
        *const Key,
        *const Info,
        usize,
        *mut *mut Value,
    ) -> Status,
    publish: unsafe extern "C" fn(*const Info, usize) -> Status,
    lookup: unsafe extern "C" fn(*mut Published, usize, *const Info, usize) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Functions {
    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: libpmix's initialisers ask nothing of the caller. Each field has the type that
        // `pmix.h` gives the function, and the library is never unloaded, so the pointers stay
        // valid.
        unsafe {
            let library = ManuallyDrop::new(Library::new(LIBRARY)?);
            Ok(Self {
                init: *library.get(b"PMIx_Init\0")?,
                finalize: *library.get(b"PMIx_Finalize\0")?,
                put: *library.get(b"PMIx_Put\0")?,
                commit: *library.get(b"PMIx_Commit\0")?,
                fence: *library.get(b"PMIx_Fence\0")?,
                get: *library.get(b"PMIx_Get\0")?,
                publish: *library.get(b"PMIx_Publish\0")?,
                lookup: *library.get(b"PMIx_Lookup\0")?,
                error_string: *library.get(b"PMIx_Error_string\0")?,
            })
        }
    }
}

/// The kinds of value that we fetch.
enum Fetched {
    Number(usize),
    Bytes(Vec<u8>),
    Other,
}

/// An initialised `libpmix`.
#[derive(Clone, Copy)]
pub(super) struct Client {
    functions: Functions,
    me: Process,
}

impl Client {
    pub(super) fn init() -> Result<Self> {
        let functions = Functions::load().map_err(|error| {
            Error::unsupported(format!(
                "the launcher speaks PMIx, but {LIBRARY} cannot be loaded ({error})"
            ))
            .with_note("install it, or put the launcher's copy on LD_LIBRARY_PATH")
        })?;
        let mut client = Self {
            functions,
            me: Process::BLANK,
        };
        // SAFETY: `me` is a writable `pmix_proc_t`, and the array of directives is empty.
        let status = unsafe { (functions.init)(&mut client.me, ptr::null_mut(), 0) };
        client.check("PMIx_Init", status).map(|()| client)
    }

    pub(super) fn finalize(&self) -> Result<()> {
        // SAFETY: the array of directives is empty.
        self.check("PMIx_Finalize", unsafe {
            (self.functions.finalize)(ptr::null(), 0)
        })
    }

    pub(super) fn rank(&self) -> usize {
        self.me.rank as usize
    }

    pub(super) fn size(&self) -> Result<usize> {
        self.number(RANK_WILDCARD, "pmix.job.size")
    }

    pub(super) fn local_rank(&self) -> Result<usize> {
        self.number(self.me.rank, "pmix.lrank")
    }

    /// Offers `bytes` to the other ranks, from the next fence that collects data.
    pub(super) fn put(&self, key: &str, bytes: &[u8]) -> Result<()> {
        // Some versions of the store lose an empty value, so each ends with a spare byte.
        let mut padded = [bytes, &[0]].concat();
        let bytes = ByteObject {
            start: padded.as_mut_ptr(),
            len: padded.len(),
        };
        let mut value = Value {
            kind: TYPE_BYTE_OBJECT,
            data: Data { bytes },
        };
        // SAFETY: the key is terminated, and the value describes `padded`; the library copies both
        // before returning.
        self.check("PMIx_Put", unsafe {
            (self.functions.put)(SCOPE_GLOBAL, &Key::new(key), &mut value)
        })?;
        // SAFETY: the function has no arguments.
        self.check("PMIx_Commit", unsafe { (self.functions.commit)() })
    }

    pub(super) fn get(&self, rank: usize, key: &str) -> Result<Vec<u8>> {
        match self.fetch(rank as u32, key)? {
            Fetched::Bytes(mut padded) if !padded.is_empty() => {
                padded.pop();
                Ok(padded)
            }
            _ => Err(wrong_type(key)),
        }
    }

    pub(super) fn fence(&self, collect_data: bool) -> Result<()> {
        let everyone = Process {
            rank: RANK_WILDCARD,
            ..self.me
        };
        let collect = Info::flag("pmix.collect");
        let directives = if collect_data {
            &raw const collect
        } else {
            ptr::null()
        };
        // SAFETY: each array is as long as its count says, and outlives this blocking call.
        self.check("PMIx_Fence", unsafe {
            (self.functions.fence)(&everyone, 1, directives, collect_data.into())
        })
    }

    pub(super) fn publish(&self, name: &str) -> bool {
        // SAFETY: the array has one element, which outlives this blocking call.
        unsafe { (self.functions.publish)(&Info::flag(&self.qualify(name)), 1) == 0 }
    }

    pub(super) fn is_published(&self, name: &str) -> bool {
        let value = Value {
            kind: 0,
            data: Data { widest: [0; 3] },
        };
        let mut query = Published {
            publisher: Process::BLANK,
            key: Key::new(&self.qualify(name)),
            value,
        };
        // SAFETY: the array has one writable element, which outlives this blocking call; there are
        // no directives.
        let status = unsafe { (self.functions.lookup)(&mut query, 1, ptr::null(), 0) };
        status == 0 && query.value.kind == TYPE_BOOL
    }

    /// Published names are shared by all the jobs of a session.
    fn qualify(&self, name: &str) -> String {
        format!(
            "{name}-{}",
            CStr::from_bytes_until_nul(&self.me.namespace)
                .unwrap_or_default()
                .to_string_lossy()
        )
    }

    fn number(&self, rank: u32, key: &str) -> Result<usize> {
        match self.fetch(rank, key)? {
            Fetched::Number(number) => Ok(number),
            _ => Err(wrong_type(key)),
        }
    }

    fn fetch(&self, rank: u32, key: &str) -> Result<Fetched> {
        let owner = Process { rank, ..self.me };
        let mut value = ptr::null_mut();
        // SAFETY: the key is terminated, there are no directives, and `value` is writable.
        let status =
            unsafe { (self.functions.get)(&owner, &Key::new(key), ptr::null(), 0, &mut value) };
        self.check("PMIx_Get", status)?;
        if value.is_null() {
            return Ok(Fetched::Other);
        }
        // SAFETY: on success we own a `pmix_value_t` from `malloc`, whose `kind` names the live
        // member of the union. A byte object's bytes are from `malloc` too. Freeing both is what
        // the `PMIX_VALUE_RELEASE` macro does.
        unsafe {
            let fetched = match (*value).kind {
                TYPE_UINT16 => Fetched::Number((*value).data.uint16.into()),
                TYPE_UINT32 => Fetched::Number((*value).data.uint32 as usize),
                TYPE_BYTE_OBJECT if !(*value).data.bytes.start.is_null() => {
                    let ByteObject { start, len } = (*value).data.bytes;
                    let bytes = slice::from_raw_parts(start, len).to_vec();
                    libc::free(start.cast());
                    Fetched::Bytes(bytes)
                }
                _ => Fetched::Other,
            };
            libc::free(value.cast());
            Ok(fetched)
        }
    }

    fn check(&self, call: &str, status: Status) -> Result<()> {
        let kind = match status {
            0 => return Ok(()),
            ERR_TIMEOUT => ErrorKind::TimedOut,
            ERR_UNREACH | ERR_LOST_CONNECTION | ERR_PARTIAL_SUCCESS => ErrorKind::Unreachable,
            _ => ErrorKind::Other,
        };
        // SAFETY: for any status, the function returns a terminated string that lives as long as
        // the library.
        let text =
            unsafe { CStr::from_ptr((self.functions.error_string)(status)) }.to_string_lossy();
        let error = Error::new(kind, format!("{call}: {text} (PMIx status {status})"));
        Err(if status == ERR_PARTIAL_SUCCESS {
            error.with_note("a rank left the job before it")
        } else {
            error
        })
    }
}

fn wrong_type(key: &str) -> Error {
    Error::new(
        ErrorKind::Other,
        format!("PMIx_Get: the value of {key} has an unexpected type"),
    )
}
