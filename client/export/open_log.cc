// Preloaded into the exporter's Python, so that the export cache learns of the files that native
// code and child processes read. Safe in any thread and after a fork: it takes no lock of its own
// and allocates nothing. It is loaded into programs that are not ours, so it needs libc alone.
//
// Each call, failed ones included, appends one record to the file that MLCTL_OPEN_LOG names: a
// letter, an absolute path and a zero byte. The letter is 'r' (read), 'w' (written), 'b' (both) or
// 'd' (a folder was listed). The reader is mlctl_export/dependencies.py.

// These would turn the functions defined here into inline wrappers or into aliases of each other.
#undef _FORTIFY_SOURCE
#undef _FILE_OFFSET_BITS

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <sys/syscall.h>
#include <sys/types.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

// Writes the folder that relative paths start from, and returns its length or -1.
ssize_t FolderOf(int folder, char* out) {
  if (folder == AT_FDCWD) {
    return getcwd(out, PATH_MAX) == nullptr ? -1 : static_cast<ssize_t>(strlen(out));
  }
  char link[32];
  if (snprintf(link, sizeof(link), "/proc/self/fd/%d", folder) < 0) return -1;
  return readlink(link, out, PATH_MAX);
}

void Append(const char* log, char mode, int folder, const char* path) {
  char record[(2 * PATH_MAX) + 3];
  const size_t path_size = strlen(path) + 1;
  if (path_size == 1 || path_size > PATH_MAX) return;
  size_t size = 0;
  record[size++] = mode;
  if (path[0] != '/') {
    const ssize_t length = FolderOf(folder, record + size);
    if (length <= 0) return;
    size += static_cast<size_t>(length);
    record[size++] = '/';
  }
  memcpy(record + size, path, path_size);
  // Opened for each record, because a program may close or reuse any descriptor that we kept. One
  // write in append mode keeps the records of several processes apart.
  const auto file = syscall(SYS_openat, AT_FDCWD, log, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0) return;
  syscall(SYS_write, file, record, size + path_size);
  syscall(SYS_close, file);
}

void Record(char mode, int folder, const char* path) {
  const char* log = getenv("MLCTL_OPEN_LOG");  // NOLINT(concurrency-mt-unsafe)
  if (log == nullptr || path == nullptr) return;
  const int saved = errno;
  Append(log, mode, folder, path);
  errno = saved;
}

void RecordOpen(int folder, const char* path, int flags) {
  if ((flags & (O_DIRECTORY | O_PATH)) != 0) return;
  const int access = flags & O_ACCMODE;
  if (access == O_RDONLY) {
    Record('r', folder, path);
  } else {
    Record(access == O_WRONLY || (flags & O_TRUNC) != 0 ? 'w' : 'b', folder, path);
  }
}

void RecordStream(const char* path, const char* mode) {
  if (mode[0] != 'w' && strchr(mode, '+') != nullptr) {
    Record('b', AT_FDCWD, path);
  } else {
    Record(mode[0] == 'r' ? 'r' : 'w', AT_FDCWD, path);
  }
}

// The mode is passed only by calls that may create a file.
mode_t ModeOf(int flags, va_list rest) {
  return (flags & O_CREAT) != 0 || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, mode_t) : 0;
}

// The definition that ours hides. It is looked up on each call: a guarded static would need
// libstdc++, and another library's constructor may open a file before ours has run.
template <typename Function>
Function* Next(Function* /*ours*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// The names and signatures are libc's.
// NOLINTBEGIN
#pragma GCC visibility push(default)
extern "C" {

#define MLCTL_OPEN(name)                                     \
  int name(const char* path, int flags, ...) {               \
    va_list rest;                                            \
    va_start(rest, flags);                                   \
    const mode_t mode = ModeOf(flags, rest);                 \
    va_end(rest);                                            \
    RecordOpen(AT_FDCWD, path, flags);                       \
    return Next(name, #name)(path, flags, mode);             \
  }                                                          \
  int __##name##_2(const char* path, int flags) {            \
    RecordOpen(AT_FDCWD, path, flags);                       \
    return Next(__##name##_2, "__" #name "_2")(path, flags); \
  }

#define MLCTL_OPENAT(name)                                           \
  int name(int folder, const char* path, int flags, ...) {           \
    va_list rest;                                                    \
    va_start(rest, flags);                                           \
    const mode_t mode = ModeOf(flags, rest);                         \
    va_end(rest);                                                    \
    RecordOpen(folder, path, flags);                                 \
    return Next(name, #name)(folder, path, flags, mode);             \
  }                                                                  \
  int __##name##_2(int folder, const char* path, int flags) {        \
    RecordOpen(folder, path, flags);                                 \
    return Next(__##name##_2, "__" #name "_2")(folder, path, flags); \
  }

#define MLCTL_FOPEN(name)                          \
  FILE* name(const char* path, const char* mode) { \
    RecordStream(path, mode);                      \
    return Next(name, #name)(path, mode);          \
  }

MLCTL_OPEN(open)
MLCTL_OPEN(open64)
MLCTL_OPENAT(openat)
MLCTL_OPENAT(openat64)
MLCTL_FOPEN(fopen)
MLCTL_FOPEN(fopen64)

DIR* opendir(const char* path) {
  Record('d', AT_FDCWD, path);
  return Next(opendir, "opendir")(path);
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND
