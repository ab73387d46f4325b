//! Putting this library's functions into the public function tables of a provider's object.
#![allow(unsafe_code)]

use parking_lot::Mutex;
use std::{any::Any, mem, ptr};

/// A copy of one of libfabric's tables, with some functions replaced.
#[repr(C)]
pub(crate) struct Table<T, Owner> {
    calls: T,
    pub(crate) original: T,
    owner: *const Owner,
}

impl<T, Owner> Table<T, Owner> {
    /// # Safety
    /// `calls` was stored by `Tables::patch`, with these types, in an object that is open.
    pub(crate) unsafe fn of<'a>(calls: *const T) -> (&'a T, &'a Owner) {
        // SAFETY: the caller's contract; an owner outlives the objects that it has patched.
        unsafe {
            let table = &*calls.cast::<Self>();
            (&table.original, &*table.owner)
        }
    }
}

/// The tables that one owner has made, each with the address of its original.
#[derive(Default)]
pub(crate) struct Tables(Mutex<Vec<(usize, Box<dyn Any>)>>);

impl Tables {
    /// Replaces an object's table with a copy that `edit` has changed, and gives the original's
    /// functions.
    ///
    /// # Safety
    /// `T` is a table of libfabric's, which begins with its size. No other thread uses the object
    /// of `slot`. `owner` holds `self`, and stays where it is until the object has closed.
    pub(crate) unsafe fn patch<T: Copy + 'static, Owner: 'static>(
        &self,
        slot: &mut *mut T,
        owner: &Owner,
        edit: impl FnOnce(&mut T),
    ) -> T {
        let mut tables = self.0.lock();
        let place = tables
            .iter()
            .position(|&(original, _)| original == slot.addr())
            .unwrap_or_else(|| {
                // SAFETY: the caller's contract. The library in use may have a longer table than
                // `T`, or a shorter one.
                let original = unsafe {
                    let mut copy: T = mem::zeroed();
                    let size = slot.cast::<usize>().read().min(size_of::<T>());
                    ptr::copy_nonoverlapping(slot.cast::<u8>(), (&raw mut copy).cast(), size);
                    (&raw mut copy).cast::<usize>().write(size);
                    copy
                };
                let mut calls = original;
                edit(&mut calls);
                // SAFETY: as above. The copy has room for every function, also those that `edit`
                // has added.
                unsafe { (&raw mut calls).cast::<usize>().write(size_of::<T>()) };
                tables.push((
                    slot.addr(),
                    Box::new(Table {
                        calls,
                        original,
                        owner: ptr::from_ref(owner),
                    }),
                ));
                tables.len() - 1
            });
        let table: &Table<T, Owner> = tables[place]
            .1
            .downcast_ref()
            .expect("a table has one type");
        *slot = ptr::from_ref(table).cast_mut().cast();
        table.original
    }
}

/// Calls a function of a table. One that is missing is `FI_ENOSYS`.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),*)) => {
        match $table.$function {
            Some(function) => function($($argument),*),
            None => -libfabric_sys::FI_ENOSYS as _,
        }
    };
}
pub(crate) use call;
