//! One suite, on both backends, through real Runs.

/// Makes a test of each backend from a function that takes a [`site::Site`].
macro_rules! on_both_backends {
    ($(fn $name:ident($site:ident) $body:block)*) => {$(
        mod $name {
            #[allow(unused_imports, reason = "not every test names something")]
            use super::*;

            fn test($site: crate::site::Site) $body

            #[test]
            fn overlay() {
                test(crate::site::Site::new(pvisor_overlayfs::Backend::Overlay));
            }

            #[test]
            fn copy() {
                test(crate::site::Site::new(pvisor_overlayfs::Backend::Copy));
            }
        }
    )*};
}

mod apply;
mod archive;
mod autorun;
mod checkpoints;
mod conflicts;
mod crashes;
mod drift;
mod format;
mod full_disk;
mod git;
mod git_formats;
mod git_layouts;
mod git_settings;
mod governed;
#[cfg(feature = "html")]
mod html;
mod killed;
mod load;
mod moves;
mod owners;
mod property;
mod review;
mod roots;
mod secrets;
mod site;
