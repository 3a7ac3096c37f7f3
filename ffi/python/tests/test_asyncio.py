import asyncio
import functools
import inspect
import os

import pytest
from harness import until_waiting

import heirlock
from heirlock import AsyncClient, Mode


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@pytest.mark.parametrize("kind", ["Client", "Guard", "Inherited"])
def test_tasks_have_the_calls_that_threads_have(kind):
    def calls(name):
        members = inspect.getmembers(getattr(heirlock, name), inspect.isfunction)
        return {key: inspect.signature(it).parameters for key, it in members if key[0] != "_"}

    assert calls(kind) == calls(f"Async{kind}")


@in_loop
async def test_many_waiting_tasks_take_no_thread_or_descriptor_each(server, other, name):
    def resources():
        return len(os.listdir("/proc/self/task")) + len(os.listdir("/proc/self/fd"))

    async def take(lock):
        async with client.lock(lock) as guard:
            return guard.lock_id

    names = [f"{name}/{it}" for it in range(300)]
    async with AsyncClient.connect(server.url) as client:
        with other.lock_all(names):
            before, tasks = resources(), [asyncio.create_task(take(it)) for it in names]
            while not (await client.inspect(names[-1])).waiters:
                pass
            assert resources() < before + 10
        assert await asyncio.gather(*tasks) == [heirlock.lock_id(it) for it in names]


@in_loop
async def test_cancelling_withdraws_the_request(server, other, name):
    async with AsyncClient.connect(server.url) as client:
        with other.lock(name):
            for request in client.lock(name), client.lock_all([name, f"{name}/free"]):
                task = asyncio.create_task(request)
                await asyncio.to_thread(until_waiting, other, name)
                task.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await task
                until_waiting(other, name, 0)
            with pytest.raises(heirlock.TimedOutError):
                await client.lock(name, timeout=0.01)
            with pytest.raises(heirlock.WouldBlockError):
                await client.lock(name, nowait=True)
            assert other.lock(f"{name}/free").is_valid()


@in_loop
async def test_cancelling_gives_back_a_grant_that_has_arrived(server, other, name):
    async with AsyncClient.connect(server.url) as client:
        with other.lock(name):
            task = asyncio.create_task(client.lock(name))
            await asyncio.to_thread(until_waiting, other, name)
        # The loop does not run meanwhile.
        until_waiting(other, name, 0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and other.lock(name).is_valid()


@in_loop
async def test_a_cancelled_upgrade_leaves_the_guard(server, other, name):
    async with AsyncClient.connect(server.url) as client, client.lock(name, Mode.PR) as guard:
        with other.lock(name, Mode.PR), pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(guard.upgrade(Mode.EX), 0.02)
        assert guard.mode is Mode.PR
        await guard.upgrade(Mode.EX)
        await guard.downgrade_confirmed(Mode.PR)
        await guard.release()
        assert other.inspect(name).holders == []


@in_loop
async def test_hooks_are_awaited_and_their_task_ends(server, name):
    flushed = []

    async def flush(it):
        await asyncio.sleep(0)
        flushed.append(it.token)

    async with AsyncClient.connect(server.url, on_flush=flush) as client:
        async with client.lock_all([name]) as (guard,):
            pass
        assert flushed == []
    assert flushed == [guard.token]
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})


@in_loop
async def test_the_hooks_outlive_a_cancellation_within_one(server, name):
    writes = [asyncio.sleep(0), asyncio.Future()]
    writes[-1].cancel()
    async with AsyncClient.connect(server.url, on_flush=lambda _: writes.pop()) as client:
        await (await client.lock(name)).release()
    assert not writes


@in_loop
async def test_recovery(server, name):
    async with AsyncClient.connect(server.url) as backup:
        writer = await AsyncClient.connect(server.url)
        await writer.set_backup(backup.node)
        assert writer.session in [it.session for it in await backup.members()]
        async with writer.lock_all([name, f"{name}/lost"]) as guards:
            await writer.abandon()
            await guards[0].wait_recalled()
        session = (await backup.next_notice()).session
        async with await backup.claim(session, name) as inherited:
            await backup.give_up(session)
            await inherited.release_settled()
        (await backup.lock(name)).unlock()
        await backup.clean(name)
        with pytest.raises(heirlock.UnrecoveredError) as caught:
            await backup.lock(f"{name}/lost")
        async with caught.value.take() as guard:
            guard.settle()
