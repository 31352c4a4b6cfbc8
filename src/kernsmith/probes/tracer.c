/* Log what each program of a build reads, starts and asks of its environment.
 *
 * compile/tracing.py compiles this with LOG and LIBRARY defined, and puts it in LD_PRELOAD. An event
 * is a letter, the process's number, a space, a text and a NUL. That module lists the letters.
 *
 * Little here calls the C library: these functions also run inside malloc, and after a vfork.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <linux/fcntl.h>
#include <stdarg.h>
#include <string.h>
#include <sys/syscall.h>

/* The headers that declare the functions below would rename some of them, so none is included. */
long syscall(long number, ...);
extern char **environ;

enum { LONGEST_PATH = 4096, INET = 2, INET6 = 10 };
static const char PRELOAD[] = "LD_PRELOAD=";

static long process; /* A fork keeps it, and so counts as the same program. */
static int (*real_execvpe)(const char *, char *const *, char *const *);

static char *lookup(char *const *variables, const char *name, size_t length) {
    for (; variables && *variables; variables++)
        if (!strncmp(*variables, name, length) && (*variables)[length] == '=')
            return *variables + length + 1;
    return NULL;
}

static int is_paused(void) {
    return !process || lookup(environ, "KERNSMITH_UNTRACED", strlen("KERNSMITH_UNTRACED"));
}

/* Write a number so that it ends at `end`, and return where it starts. */
static char *digits(char *end, long number) {
    do *--end = (char)('0' + number % 10);
    while (number /= 10);
    return end;
}

static void note_in(char kind, const char *folder, const char *text) {
    if (!text || is_paused()) return;
    int error = errno;
    char head[24] = {[23] = ' '};
    char *start = digits(head + 23, process);
    *--start = kind;
    struct {
        const void *data;
        size_t size;
    } parts[] = {{start, head + 24 - start}, {folder, strlen(folder)}, {text, strlen(text) + 1}};
    /* It is opened anew each time, since a program may close or reuse any descriptor. */
    long log = syscall(SYS_openat, AT_FDCWD, LOG, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (log >= 0) {
        syscall(SYS_writev, log, parts, 3);
        syscall(SYS_close, log);
    }
    errno = error;
}

static void note(char kind, const char *text) { note_in(kind, "", text); }

static void note_path(char kind, int base, const char *path) {
    if (!path || !*path || is_paused()) return;
    int error = errno;
    char folder[LONGEST_PATH + 2] = "";
    if (*path != '/') {
        char number[24] = "", link[48] = "/proc/self/fd/";
        if (base == AT_FDCWD) {
            syscall(SYS_getcwd, folder, LONGEST_PATH);
        } else if (base >= 0) {
            strcat(link, digits(number + 23, base));
            syscall(SYS_readlinkat, AT_FDCWD, link, folder, LONGEST_PATH);
        }
        strcat(folder, "/");
    }
    note_in(kind, folder, path);
    errno = error;
}

static int note_library(struct dl_phdr_info *library, size_t size, void *unused) {
    note_path('o', AT_FDCWD, library->dlpi_name);
    return 0;
}

/* The loader opens libraries unseen, so they are listed at the start and again at the end. */
__attribute__((destructor)) static void note_libraries(void) { dl_iterate_phdr(note_library, NULL); }

__attribute__((constructor)) static void announce(int count, char **arguments) {
    char program[LONGEST_PATH + 1] = "";
    process = syscall(SYS_getpid);
    real_execvpe = dlsym(RTLD_NEXT, "execvpe");
    syscall(SYS_readlinkat, AT_FDCWD, "/proc/self/exe", program, LONGEST_PATH);
    note('x', program);
    note_path('c', AT_FDCWD, ".");
    for (int index = 0; index < count; index++) note('a', arguments[index]);
    note_libraries();
}

char *getenv(const char *name) {
    note('v', name);
    return lookup(environ, name, strlen(name));
}

/* Define a function that runs `noting`, and then the C library's function of the same name. */
#define FORWARD(type, name, parameters, arguments, noting) \
    type name parameters {                                 \
        static type(*real) parameters;                     \
        if (!real) real = dlsym(RTLD_NEXT, #name);         \
        noting;                                            \
        return real arguments;                             \
    }

/* Opening a file. */

static int open_in(int base, const char *path, int flags, int mode) {
    if ((flags & O_ACCMODE) != O_RDONLY) note_path('w', base, path);
    if ((flags & O_ACCMODE) != O_WRONLY && !(flags & (O_TRUNC | O_EXCL)))
        note_path(flags & O_PATH ? 's' : 'r', base, path);
    return syscall(SYS_openat, base, path, flags, mode);
}

#define OPEN(name, base, ...)                       \
    int name(__VA_ARGS__, int flags, ...) {         \
        va_list more;                               \
        va_start(more, flags);                      \
        int mode = va_arg(more, int);               \
        va_end(more);                               \
        return open_in(base, path, flags, mode);    \
    }
OPEN(open, AT_FDCWD, const char *path)
OPEN(open64, AT_FDCWD, const char *path)
OPEN(__open_2, AT_FDCWD, const char *path)
OPEN(__open64_2, AT_FDCWD, const char *path)
OPEN(openat, base, int base, const char *path)
OPEN(openat64, base, int base, const char *path)
OPEN(__openat_2, base, int base, const char *path)
OPEN(__openat64_2, base, int base, const char *path)

static void note_stream(const char *path, const char *mode) {
    if (*mode != 'r' || strchr(mode, '+')) note_path('w', AT_FDCWD, path);
    if (*mode == 'r' || (*mode == 'a' && strchr(mode, '+'))) note_path('r', AT_FDCWD, path);
}
FORWARD(void *, fopen, (const char *path, const char *mode), (path, mode), note_stream(path, mode))
FORWARD(void *, fopen64, (const char *path, const char *mode), (path, mode), note_stream(path, mode))
FORWARD(void *, freopen, (const char *path, const char *mode, void *stream), (path, mode, stream),
        note_stream(path, mode))
FORWARD(void *, opendir, (const char *path), (path), note_path('d', AT_FDCWD, path))
FORWARD(int, mkdir, (const char *path, unsigned mode), (path, mode), note_path('m', AT_FDCWD, path))

/* Giving a file another name. */

static void note_move(int from, const char *old, int to, const char *new) {
    note_path('r', from, old);
    note_path('w', to, new);
}
#define MOVE(name)                                                     \
    FORWARD(int, name, (const char *old, const char *new), (old, new), \
            note_move(AT_FDCWD, old, AT_FDCWD, new))
#define MOVE_AT(name)                                                                   \
    FORWARD(int, name, (int from, const char *old, int to, const char *new, int flags), \
            (from, old, to, new, flags), note_move(from, old, to, new))
MOVE(rename)
MOVE(link)
MOVE_AT(renameat)
MOVE_AT(renameat2)
MOVE_AT(linkat)

/* Asking whether a file is there. A program for a C library before 2.33 calls the forms with an x. */

static int status_in(int base, const char *path, void *status, int flags) {
    note_path('s', base, path);
    return syscall(SYS_newfstatat, base, path, status, flags);
}

#define STATUS(name, old_name, flags)                                                             \
    int name(const char *path, void *status) { return status_in(AT_FDCWD, path, status, flags); } \
    int old_name(int version, const char *path, void *status) { return name(path, status); }
#define STATUS_AT(name, old_name)                                                  \
    int name(int base, const char *path, void *status, int flags) {                \
        return status_in(base, path, status, flags);                               \
    }                                                                              \
    int old_name(int version, int base, const char *path, void *status, int flags) { \
        return status_in(base, path, status, flags);                               \
    }
STATUS(stat, __xstat, 0)
STATUS(stat64, __xstat64, 0)
STATUS(lstat, __lxstat, AT_SYMLINK_NOFOLLOW)
STATUS(lstat64, __lxstat64, AT_SYMLINK_NOFOLLOW)
STATUS_AT(fstatat, __fxstatat)
STATUS_AT(fstatat64, __fxstatat64)
FORWARD(int, statx, (int base, const char *path, int flags, unsigned mask, void *status),
        (base, path, flags, mask, status), note_path('s', base, path))
FORWARD(int, access, (const char *path, int mode), (path, mode), note_path('s', AT_FDCWD, path))
FORWARD(int, eaccess, (const char *path, int mode), (path, mode), note_path('s', AT_FDCWD, path))
FORWARD(int, faccessat, (int base, const char *path, int mode, int flags), (base, path, mode, flags),
        note_path('s', base, path))
FORWARD(long, readlink, (const char *path, char *text, size_t size), (path, text, size),
        note_path('s', AT_FDCWD, path))
FORWARD(char *, __realpath_chk, (const char *path, char *real_path, size_t size),
        (path, real_path, size), note_path('s', AT_FDCWD, path))

/* dlsym may give the oldest realpath, which takes no null. */
char *realpath(const char *path, char *real_path) {
    extern char *canonicalize_file_name(const char *path);
    if (real_path) return __realpath_chk(path, real_path, LONGEST_PATH);
    note_path('s', AT_FDCWD, path);
    return canonicalize_file_name(path);
}

/* Reaching the network. */

static void note_address(const unsigned short *family) {
    if (family && (*family == INET || *family == INET6)) note('n', "");
}
FORWARD(int, connect, (int socket, const void *address, unsigned size), (socket, address, size),
        note_address(address))

/* Starting a program. One that is given an environment of its own still gets this library. */

static size_t count_of(char *const *variables) {
    size_t count = 0;
    while (variables && variables[count]) count++;
    return count;
}

static char *const *traced(const char *program, char *const *variables, char **copy) {
    if (is_paused()) return variables;
    if (strchr(program, '/'))
        note_path('p', AT_FDCWD, program);
    else
        note('p', program);
    const char *preloaded = lookup(variables, PRELOAD, strlen(PRELOAD) - 1);
    if (preloaded && !strstr(preloaded, LIBRARY)) note('u', program);
    if (preloaded) return variables;
    size_t count = count_of(variables);
    memcpy(copy, variables, count * sizeof *copy);
    copy[count] = "LD_PRELOAD=" LIBRARY;
    copy[count + 1] = NULL;
    return copy;
}

int execve(const char *program, char *const *arguments, char *const *variables) {
    char *copy[count_of(variables) + 2];
    return syscall(SYS_execve, program, arguments, traced(program, variables, copy));
}

int execv(const char *program, char *const *arguments) {
    return execve(program, arguments, environ);
}

int execvp(const char *program, char *const *arguments) {
    char *copy[count_of(environ) + 2];
    return real_execvpe(program, arguments, traced(program, environ, copy));
}

#define SPAWN(name)                                                                        \
    FORWARD(int, name,                                                                     \
            (void *child, const char *program, const void *actions, const void *settings,  \
             char *const *arguments, char *const *variables),                              \
            (child, program, actions, settings, arguments, traced(program, variables, copy)), \
            char *copy[count_of(variables) + 2])
SPAWN(posix_spawn)
SPAWN(posix_spawnp)
