//! Memory properties, which describe the provider's allocation around an address.

use crate::abi::{self, INVALID_ARGUMENT};
use crate::boundary::{Argument, Out, Result, entries, require};
use crate::pool::UmfPool;
use crate::tracker::{Record, pool_at, with_import};

enum Property {
    Word(usize),
    PointerType,
    /// The provider's to answer.
    Other,
}

fn property(record: &Record, id: i32) -> Result<(&UmfPool, Property)> {
    // SAFETY: a record does not outlive its pool.
    let pool = unsafe { <&UmfPool>::from_c(record.pool) }?;
    let property = match id {
        ..=abi::PROPERTY_INVALID => return Err(INVALID_ARGUMENT),
        abi::PROPERTY_PROVIDER => Property::Word(pool.provider().handle()),
        abi::PROPERTY_POOL if record.is_imported => Property::Word(0),
        abi::PROPERTY_POOL => Property::Word(record.pool),
        abi::PROPERTY_BASE_ADDRESS => Property::Word(record.base),
        abi::PROPERTY_BASE_SIZE => Property::Word(record.size),
        abi::PROPERTY_BUFFER_ID => Property::Word(record.id as usize),
        abi::PROPERTY_POINTER_TYPE => Property::PointerType,
        _ => Property::Other,
    };
    Ok((pool, property))
}

fn size(record: &Record, id: i32) -> Result<usize> {
    match property(record, id)? {
        (_, Property::Word(_)) => Ok(size_of::<usize>()),
        (_, Property::PointerType) => Ok(size_of::<i32>()),
        (pool, Property::Other) => pool.provider().property_size(id),
    }
}

entries! {
    catch:
    #[unsafe(no_mangle)]
    fn umfGetMemoryPropertiesHandle(address: usize, out: Out<usize>) {
        // SAFETY: the caller is not destroying the pool that holds the address.
        let pool = unsafe { pool_at(address).and_then(|pool| <&UmfPool>::from_c(pool)) }.ok();
        let handle = |record: &Record| std::ptr::from_ref(record).expose_provenance();
        let found = pool.and_then(|pool| pool.provider().tracker()?.with_record(address, handle));
        out.set(found.or_else(|| with_import(address, handle)).ok_or(INVALID_ARGUMENT)?)
    }

    #[unsafe(no_mangle)]
    fn umfGetMemoryPropertySize(record: &Record, id: i32, out: Out<usize>) {
        out.set(size(record, id)?)
    }

    #[unsafe(no_mangle)]
    fn umfGetMemoryProperty(record: &Record, id: i32, out: Out<u8>, room: usize) {
        require(room >= size(record, id)?.max(1))?;
        let (pool, property) = property(record, id)?;
        // SAFETY: there is room for the property, and the record's allocation is live.
        unsafe {
            match property {
                Property::Word(word) => out.cast().set(word),
                Property::PointerType => out.cast().set(pool.provider().pointer_type(record.base)?),
                Property::Other => pool.provider().property(record.base, id, out.as_ptr()),
            }
        }
    }
}
