"""Reading an HTTP answer whose size is not ours to choose."""

import aiohttp


class TooLarge(Exception):
    pass


async def read_body(response: aiohttp.ClientResponse, limit: int) -> bytes:
    body = bytearray()
    async for piece in response.content.iter_any():
        body += piece
        if len(body) > limit:
            raise TooLarge(f"the answer is larger than {limit // 2**20} MiB")
    return bytes(body)
