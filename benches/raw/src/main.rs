//! The work `message` on shm, with the calls of `baseline.c`: `raw message shm local COUNT SIZE`.

use ofi_libfabric_sys::bindgen::*;
use std::{ffi::c_void, mem::zeroed, ptr::null_mut, time::Instant};

const TAG: u64 = 7;
const AGAIN: isize = -(FI_EAGAIN as isize);

struct Side {
    ep: *mut fid_ep,
    cq: *mut fid_cq,
    av: *mut fid_av,
    name: [u8; 256],
}

impl Side {
    /// # Safety
    /// `domain` is open, and was opened from `info`.
    unsafe fn open(domain: *mut fid_domain, info: *mut fi_info) -> Self {
        let mut side = Self {
            ep: null_mut(),
            cq: null_mut(),
            av: null_mut(),
            name: [0; 256],
        };
        // SAFETY: the caller's contract; each object is used only after it has opened.
        unsafe {
            let mut queue = fi_cq_attr {
                format: fi_cq_format_FI_CQ_FORMAT_TAGGED,
                ..zeroed()
            };
            let mut vector = fi_av_attr {
                type_: fi_av_type_FI_AV_TABLE,
                ..zeroed()
            };
            assert_eq!(fi_cq_open(domain, &mut queue, &mut side.cq, null_mut()), 0);
            assert_eq!(fi_av_open(domain, &mut vector, &mut side.av, null_mut()), 0);
            assert_eq!(fi_endpoint(domain, info, &mut side.ep, null_mut()), 0);
            assert_eq!(fi_ep_bind(side.ep, side.av.cast(), 0), 0);
            assert_eq!(
                fi_ep_bind(side.ep, side.cq.cast(), (FI_TRANSMIT | FI_RECV).into()),
                0
            );
            assert_eq!(fi_enable(side.ep), 0);
            assert_eq!(
                fi_getname(
                    side.ep.cast(),
                    side.name.as_mut_ptr().cast(),
                    &mut side.name.len()
                ),
                0
            );
        }
        side
    }

    /// Calls `call` until it gives `expected`, moving the data of both sides meanwhile.
    fn repeat(&self, other: &Self, expected: isize, mut call: impl FnMut() -> isize) {
        loop {
            match call() {
                // SAFETY: the queues are open, and no entry is asked for.
                AGAIN => unsafe {
                    _ = (
                        fi_cq_read(self.cq, null_mut(), 0),
                        fi_cq_read(other.cq, null_mut(), 0),
                    )
                },
                code => return assert_eq!(code, expected),
            }
        }
    }
}

fn main() {
    let count: u64 = std::env::args()
        .nth(4)
        .and_then(|count| count.parse().ok())
        .expect("the count is a number");
    // SAFETY: each object is used only after it has opened, and each buffer only after its
    // completion.
    unsafe {
        let hints = fi_dupinfo(null_mut());
        let mut info = null_mut();
        let mut fabric = null_mut();
        let mut domain = null_mut();
        (*hints).caps = FI_TAGGED.into();
        (*(*hints).ep_attr).type_ = fi_ep_type_FI_EP_RDM;
        (*(*hints).tx_attr).msg_order = FI_ORDER_SAS.into();
        (*(*hints).rx_attr).msg_order = FI_ORDER_SAS.into();
        (*(*hints).domain_attr).threading = fi_threading_FI_THREAD_DOMAIN;
        (*(*hints).fabric_attr).prov_name = c"shm".as_ptr().cast_mut();
        assert_eq!(
            fi_getinfo(
                FI_MAJOR_VERSION << 16 | FI_MINOR_VERSION,
                null_mut(),
                null_mut(),
                0,
                hints,
                &mut info
            ),
            0
        );
        (*(*info).domain_attr).control_progress = fi_progress_FI_PROGRESS_CONTROL_UNIFIED;
        assert_eq!(fi_fabric((*info).fabric_attr, &mut fabric, null_mut()), 0);
        assert_eq!(fi_domain(fabric, info, &mut domain, null_mut()), 0);
        let a = Side::open(domain, info);
        let b = Side::open(domain, info);
        let mut to_b = 0;
        assert_eq!(
            fi_av_insert(a.av, b.name.as_ptr().cast(), 1, &mut to_b, 0, null_mut()),
            1
        );
        assert_eq!(
            fi_av_insert(b.av, a.name.as_ptr().cast(), 1, &mut 0, 0, null_mut()),
            1
        );

        let start = Instant::now();
        let mut incoming = 0_u64;
        let mut entry = zeroed::<fi_cq_tagged_entry>();
        let into = (&raw mut incoming).cast::<c_void>();
        let entry = (&raw mut entry).cast();
        for mut number in 1..=count {
            let from = (&raw mut number).cast();
            b.repeat(&a, 0, || {
                fi_trecv(b.ep, into, 8, null_mut(), u64::MAX, TAG, 0, into)
            });
            a.repeat(&b, 0, || fi_tinject(a.ep, from, 8, to_b, TAG));

            b.repeat(&a, 1, || fi_cq_read(b.cq, entry, 1));
        }
        assert_eq!(incoming, count);
        println!("{}", start.elapsed().as_nanos() as f64 / count as f64);
        assert_eq!((fi_close(a.ep.cast()), fi_close(b.ep.cast())), (0, 0));
    }
}
