//! Ordinary work, with the real programs.

mod host_tools;

use pvisor_core::{Attempt, executor::Landlocked};

use crate::fixture::{Site, works};

async fn both(site: &Site) -> [Attempt; 2] {
    let start = async |run: pvisor_core::Run| run.host_toolchains().start().await.unwrap();
    [start(site.run()).await, start(site.run().executor(Landlocked::new())).await]
}

#[tokio::test]
async fn git_commits_branches_and_collects_garbage() {
    let site = Site::new();
    let script = "export GIT_AUTHOR_NAME=a GIT_AUTHOR_EMAIL=a@a.test GIT_COMMITTER_NAME=a GIT_COMMITTER_EMAIL=a@a.test
        git init -q -b main . && git add . && git commit -qm one && git switch -qc topic && echo x >> file &&
        git commit -qam two && git gc -q && git fsck && git clone -q . \"$(mktemp -d)\" && git log --format=%s";
    for attempt in both(&site).await {
        assert_eq!(works(&attempt, script).await, "two\none\n");
    }
}

#[tokio::test]
async fn cargo_builds_and_tests() {
    let site = Site::new();
    site.write("workspace/Cargo.toml", "[package]\nname = \"sample\"\nedition = \"2021\"\n");
    site.write("workspace/src/main.rs", "fn main() { std::thread::spawn(|| println!(\"built\")).join().unwrap() }");
    for attempt in both(&site).await {
        assert_eq!(works(&attempt, "cargo run -q --offline").await, "built\n");
    }
    assert!(!site.workspace.join("target").exists());
}

#[tokio::test]
#[ignore = "needs make"]
async fn make_compiles_in_parallel() {
    let site = Site::new();
    site.write("workspace/Makefile", "all: a b\n");
    site.write("workspace/a.c", "int main() { return 0; }");
    site.write("workspace/b.c", "int main() { return 0; }");
    for attempt in both(&site).await {
        assert_eq!(works(&attempt, "make -s -j2 && ./a && ./b && make -q && echo done").await, "done\n");
    }
}

#[tokio::test]
#[ignore = "needs Python"]
async fn python_has_venv_asyncio_multiprocessing_and_a_server_on_loopback() {
    let site = Site::new();
    site.write("workspace/folder/file", "");
    site.write(
        "workspace/work.py",
        "import asyncio, getpass, multiprocessing, os, pty, socket, sys, tempfile
async def main():
    async def greet(reader, writer):
        writer.write(b'served'); writer.close()
    server = await asyncio.start_server(greet, '127.0.0.1', 0)
    reader, _ = await asyncio.open_connection(socket.gethostname(), server.sockets[0].getsockname()[1])
    child = await asyncio.create_subprocess_exec('true')
    print((await reader.read()).decode(), await child.wait())
if __name__ == '__main__':
    asyncio.run(main())
    with multiprocessing.Pool(2) as pool, multiprocessing.Manager() as manager:
        print(pool.map(abs, [-1, -2]), manager.list([3])[0])
    os.rename('folder', 'renamed'); pty.openpty(); tempfile.mkstemp(); getpass.getuser()
    print(sys.prefix != sys.base_prefix)
",
    );
    let [attempt, landlocked] = both(&site).await;
    let venv = "python3 -m venv --without-pip venv && venv/bin/python";
    assert_eq!(works(&attempt, &format!("{venv} work.py")).await, "served 0\n[1, 2] 3\nTrue\n");
    works(
        &landlocked,
        &format!("{venv} -c 'import asyncio, tempfile; tempfile.mkstemp(); asyncio.run(asyncio.sleep(0))'"),
    )
    .await;
}

#[tokio::test]
#[ignore = "needs Node"]
async fn node_has_children_files_and_a_server_on_loopback() {
    let site = Site::new();
    site.write(
        "workspace/work.mjs",
        "import http from 'http'; import fs from 'fs/promises'; import os from 'os'; import { execSync } from 'child_process';
await fs.writeFile('made', execSync('echo served')); os.networkInterfaces(); os.cpus();
const server = http.createServer(async (_, reply) => reply.end(await fs.readFile('made')));
await new Promise(listening => server.listen(0, '127.0.0.1', listening));
process.stdout.write(await (await fetch(`http://127.0.0.1:${server.address().port}`)).text());
process.exit(0);
",
    );
    let [attempt, landlocked] = both(&site).await;
    assert_eq!(works(&attempt, "node work.mjs").await, "served\n");
    assert_eq!(works(&landlocked, r#"node -p 'child_process.execSync("printf ran") + ""'"#).await, "ran\n");
}
