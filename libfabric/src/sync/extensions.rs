//! State that a higher layer keeps in a lower one's object.

use std::any::Any;

/// At most one value of each type.
#[derive(Default)]
pub(crate) struct Extensions(Vec<Box<dyn Any>>);

impl Extensions {
    /// The value of type `T`, which starts as the default.
    pub(crate) fn get<T: Any + Default>(&mut self) -> &mut T {
        let place = self
            .0
            .iter()
            .position(|value| value.is::<T>())
            .unwrap_or_else(|| {
                self.0.push(Box::new(T::default()));
                self.0.len() - 1
            });
        self.0[place]
            .downcast_mut()
            .expect("the value has this type")
    }
}
