//! The workspace, for the host's file tools.

mod workspace;

use std::{
    ffi::OsString,
    io,
    path::Path,
    sync::{Arc, OnceLock},
};

use cap_std::fs::Dir;

use crate::{Error, Result, driver::Presence, error::blocking, session::Session};
pub(crate) use workspace::Workspace;

/// The workspace as commands see it: staged, and with the same paths hidden or read-only.
///
/// A path is relative to [`Attempt::directory`](crate::Attempt::directory), or absolute and under it. No path and no
/// link leads out, and the policy holds whoever the host is, root too. A failure is an [`Error::File`], unless the
/// Attempt has ended or its journal or stage has failed. A change waits while the breaker has paused the Attempt.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let folder = tempfile::tempdir()?;
/// # let attempt = pvisor_core::Run::builder(folder.path().join("bundle")).start().await?;
/// let files = attempt.files_for("call_1")?;
/// files.write("notes", "first\n").await?;
/// assert_eq!(files.read_to_string(attempt.directory().join("notes")).await?, "first\n");
/// assert!(files.read("../outside").await.is_err());
/// # Ok(()) }
/// ```
pub struct Files<'a> {
    session: &'a Session,
    workspace: &'a Arc<Workspace>,
    tool_call_id: Option<String>,
    /// It is there once the `Dir` has been lent.
    presence: OnceLock<Presence>,
}

/// What [`Files`] finds at a path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// Its name in its folder.
    pub name: OsString,
    /// What it is.
    pub kind: FileKind,
    /// Its size. In a listing it is 0 for what the policy hides.
    pub bytes: u64,
    /// Its permission bits. In a listing they are 0 for what the policy hides.
    pub mode: u32,
}

/// The kind of a [`FileInfo`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A folder.
    Folder,
    /// A symbolic link.
    Link,
    /// A socket, a FIFO or a device. It can be neither read nor written here.
    Special,
}

impl std::fmt::Debug for Files<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Files").field("tool_call_id", &self.tool_call_id).finish_non_exhaustive()
    }
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| Error::File { path: path.to_owned(), cause }
}

impl<'a> Files<'a> {
    pub(crate) fn new(session: &'a Session, workspace: &'a Arc<Workspace>, tool_call_id: Option<String>) -> Self {
        Self { session, workspace, tool_call_id, presence: OnceLock::new() }
    }

    async fn perform<T: Send + 'static>(
        &self,
        presence: Option<Presence>,
        work: impl FnOnce(&Workspace) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let workspace = Arc::clone(self.workspace);
        let in_progress = Arc::clone(&self.session.file_work).read_owned().await;
        // After the last wait, since the Attempt may have ended during any.
        self.session.live()?;
        // The work goes on if this future is dropped, so it holds the guards itself.
        let done = blocking(move || {
            let done = work(&workspace);
            drop((workspace, presence, in_progress));
            done
        })
        .await;
        self.session.after_file_tool().await.and(done)
    }

    async fn look<T: Send + 'static>(
        &self,
        path: &Path,
        work: impl FnOnce(&Workspace, &Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T> {
        let path = path.to_owned();
        self.perform(None, move |workspace| work(workspace, &path).map_err(at(&path))).await
    }

    async fn enter(&self) -> Result<Presence> {
        self.session.live()?;
        let presence = self.session.enter(None, self.tool_call_id.clone()).await?;
        self.session.wait_out_pause().await;
        Ok(presence)
    }

    async fn change(
        &self,
        path: &Path,
        work: impl FnOnce(&Workspace, &Path) -> io::Result<()> + Send + 'static,
    ) -> Result<()> {
        let (path, presence) = (path.to_owned(), self.enter().await?);
        self.perform(Some(presence), move |workspace| work(workspace, &path).map_err(at(&path))).await
    }

    /// The whole of a file. The agent decides how large that is: [`read_range`](Self::read_range) sets a bound.
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        self.read_range(path, 0, u64::MAX).await
    }

    /// At most `bytes` of a file, from `offset` on.
    pub async fn read_range(&self, path: impl AsRef<Path>, offset: u64, bytes: u64) -> Result<Vec<u8>> {
        self.look(path.as_ref(), move |workspace, path| workspace.read(path, offset, bytes)).await
    }

    /// The whole of a file that is UTF-8.
    pub async fn read_to_string(&self, path: impl AsRef<Path>) -> Result<String> {
        let invalid = |cause| io::Error::new(io::ErrorKind::InvalidData, cause);
        String::from_utf8(self.read(&path).await?)
            .map_err(|cause| Error::File { path: path.as_ref().to_owned(), cause: invalid(cause.utf8_error()) })
    }

    /// What is at a path, at the end of any links.
    pub async fn metadata(&self, path: impl AsRef<Path>) -> Result<FileInfo> {
        self.look(path.as_ref(), Workspace::metadata).await
    }

    /// Whether something is at a path, at the end of any links.
    pub async fn exists(&self, path: impl AsRef<Path>) -> Result<bool> {
        match self.metadata(path).await {
            Err(Error::File { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// What is in a folder, in the order of the names. Links in it are not followed.
    pub async fn read_dir(&self, path: impl AsRef<Path>) -> Result<Vec<FileInfo>> {
        self.look(path.as_ref(), Workspace::read_dir).await
    }

    /// Creates a file in a folder that exists, or replaces its contents.
    pub async fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> Result<()> {
        let contents = contents.as_ref().to_owned();
        self.change(path.as_ref(), move |workspace, path| workspace.write(path, &contents)).await
    }

    /// Creates a folder, and those above it that are missing.
    pub async fn create_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        self.change(path.as_ref(), Workspace::create_dir_all).await
    }

    /// Renames a file, or a folder that the Attempt made. An existing folder needs a command, such as `mv`.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        let (from, to, presence) = (from.as_ref().to_owned(), to.as_ref().to_owned(), self.enter().await?);
        self.perform(Some(presence), move |workspace| {
            let (old, new) = (workspace.movable(&from).map_err(at(&from))?, workspace.movable(&to).map_err(at(&to))?);
            old.folder.rename(old.name, &new.folder, new.name).map_err(at(&from))
        })
        .await
    }

    /// Removes a file or a link.
    pub async fn remove_file(&self, path: impl AsRef<Path>) -> Result<()> {
        self.remove(path.as_ref(), Dir::remove_file).await
    }

    /// Removes an empty folder.
    pub async fn remove_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.remove(path.as_ref(), Dir::remove_dir).await
    }

    /// Removes a folder with all that is in it. Folders nested more than 128 deep need a command, such as `rm -r`.
    pub async fn remove_dir_all(&self, path: impl AsRef<Path>) -> Result<()> {
        self.remove(path.as_ref(), workspace::remove_tree).await
    }

    async fn remove(&self, path: &Path, remove: fn(&Dir, OsString) -> io::Result<()>) -> Result<()> {
        self.change(path, move |workspace, path| {
            workspace.movable(path).and_then(|place| remove(&place.folder, place.name))
        })
        .await
    }

    /// The workspace as a cap-std [`Dir`], for streaming and for all that this type lacks.
    ///
    /// The policy is not checked there, and only the executor's mounts stand in the way. With those of
    /// [`Namespaces`](crate::executor::Namespaces), root reads a hidden file as empty, and any host can remove or
    /// rename a guarded path. So give it no path that a model chose.
    ///
    /// Until this `Files` is dropped, its tool call counts as changing files. No checkpoint follows by itself.
    pub fn dir(&self) -> Result<&Dir> {
        self.session.live()?;
        self.presence.get_or_init(|| self.session.parts.context.enter(None, self.tool_call_id.clone()));
        self.session.stand_at(|| None)?;
        Ok(&self.workspace.dir)
    }
}
