//! libfabric's doubly linked lists, in a provider's private structures.
#![allow(unsafe_code)]

/// Whether `words`, which were copied from `start`, are the heads of empty lists.
pub(super) fn are_empty_lists(words: &[usize], start: usize) -> bool {
    let heads = (start..).step_by(size_of::<Link>());
    words
        .chunks(2)
        .zip(heads)
        .all(|(link, head)| link == [head, head])
}

/// libfabric's `dlist_entry`: the head of a circular list, or a member's place in one.
#[repr(C)]
pub(super) struct Link {
    next: *mut Link,
    previous: *mut Link,
}

impl Link {
    /// The members of the list at `head`, each of which has its link at `offset`.
    ///
    /// # Safety
    /// The list is well formed, and does not change while the iterator is used.
    pub(super) unsafe fn members<T>(
        head: *mut Self,
        offset: usize,
    ) -> impl Iterator<Item = *mut T> {
        // SAFETY: the caller's contract.
        let next =
            move |link: &*mut Self| Some(unsafe { (**link).next }).filter(|&next| next != head);
        std::iter::successors(next(&head), next)
            .map(move |link| link.wrapping_byte_sub(offset).cast())
    }

    /// # Safety
    /// As `members`.
    pub(super) unsafe fn last<T>(head: *mut Self, offset: usize) -> Option<*mut T> {
        // SAFETY: the caller's contract.
        let last = unsafe { (*head).previous };
        (last != head).then(|| last.wrapping_byte_sub(offset).cast())
    }

    /// # Safety
    /// As `members`.
    pub(super) unsafe fn is_empty(head: *mut Self) -> bool {
        // SAFETY: the caller's contract.
        unsafe { (*head).next == head }
    }

    /// # Safety
    /// `head` is writable.
    pub(super) unsafe fn clear(head: *mut Self) {
        // SAFETY: the caller's contract.
        unsafe {
            *head = Self {
                next: head,
                previous: head,
            }
        }
    }

    /// # Safety
    /// `link` is in a list that is well formed, and that nothing else uses.
    pub(super) unsafe fn remove(link: *mut Self) {
        // SAFETY: the caller's contract.
        unsafe {
            (*(*link).previous).next = (*link).next;
            (*(*link).next).previous = (*link).previous;
        }
    }

    /// # Safety
    /// `link` is in no list, and that at `head` is as for `remove`.
    pub(super) unsafe fn push_front(link: *mut Self, head: *mut Self) {
        // SAFETY: the caller's contract.
        unsafe {
            *link = Self {
                next: (*head).next,
                previous: head,
            };
            (*(*head).next).previous = link;
            (*head).next = link;
        }
    }

    /// # Safety
    /// Both lists are as for `remove`.
    pub(super) unsafe fn move_to_front(link: *mut Self, head: *mut Self) {
        // SAFETY: the caller's contract.
        unsafe {
            Self::remove(link);
            Self::push_front(link, head);
        }
    }

    /// # Safety
    /// As `move_to_front`.
    pub(super) unsafe fn move_all(from: *mut Self, to: *mut Self) {
        // SAFETY: the caller's contract.
        unsafe {
            while !Self::is_empty(from) {
                Self::move_to_front((*from).previous, to);
            }
        }
    }
}
