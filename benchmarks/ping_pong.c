// A bare ping-pong on a non-blocking socket. Both sides spin instead of sleeping.
// Each function returns 0, or -1 if the connection fails.

#include <errno.h>
#include <stddef.h>
#include <sys/socket.h>

static int send_all(int fd, const char* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = send(fd, data + done, size - done, MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN) return -1;
    if (count > 0) done += count;
  }
  return 0;
}

static int receive_all(int fd, char* data, size_t size) {
  for (size_t done = 0; done < size;) {
    const ssize_t count = recv(fd, data + done, size - done, 0);
    if (count == 0 || (count < 0 && errno != EAGAIN)) return -1;
    if (count > 0) done += count;
  }
  return 0;
}

int ping(int fd, const char* outgoing, char* incoming, int size, int rounds) {
  while (rounds--) {
    if (send_all(fd, outgoing, size) || receive_all(fd, incoming, size)) return -1;
  }
  return 0;
}

int pong(int fd, const char* outgoing, char* incoming, int size, int rounds) {
  while (rounds--) {
    if (receive_all(fd, incoming, size) || send_all(fd, outgoing, size)) return -1;
  }
  return 0;
}
