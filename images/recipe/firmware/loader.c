// The firmware's only way to boot: one PE kernel, one initrd and one command line from fw_cfg.
//
// All of this runs before the kernel is measured, so a slip here would let the host run code that
// then extends the expected values itself. edk2's own loader adds the host's sizes in 32 bits,
// takes any number of files, and leaves a kernel that it can't start to the boot menu. This one
// bounds each size before it uses it, and ends every failure by powering off.
#include <PiDxe.h>
//
#include <Guid/Acpi.h>
#include <Guid/LinuxEfiInitrdMedia.h>
#include <Library/BaseLib.h>
#include <Library/BaseMemoryLib.h>
#include <Library/MemoryAllocationLib.h>
#include <Library/NvVarsFileLib.h>
#include <Library/PrintLib.h>
#include <Library/QemuFwCfgLib.h>
#include <Library/QemuLoadImageLib.h>
#include <Library/SerialPortLib.h>
#include <Library/UefiBootServicesTableLib.h>
#include <Library/UefiLib.h>
#include <Library/UefiRuntimeServicesTableLib.h>
#include <Protocol/CcMeasurement.h>
#include <Protocol/LoadFile2.h>
#include <Protocol/LoadedImage.h>

// Small against the guest's memory, because Linux boots on if it can't allocate a measurement.
enum { MAX_SETUP = SIZE_128KB, MAX_KERNEL = SIZE_64MB, MAX_INITRD = SIZE_128MB, MAX_LINE = 2048 };

typedef struct {
  UINT8* data;
  UINTN size;
} Blob;

#pragma pack(1)
typedef struct {
  VENDOR_DEVICE_PATH vendor;
  EFI_DEVICE_PATH_PROTOCOL end;
} MediaPath;
#pragma pack()

#define MEDIA_PATH(...)                                                                          \
  {                                                                                              \
    {{MEDIA_DEVICE_PATH, MEDIA_VENDOR_DP, {sizeof(VENDOR_DEVICE_PATH)}}, __VA_ARGS__}, {         \
      END_DEVICE_PATH_TYPE, END_ENTIRE_DEVICE_PATH_SUBTYPE, { sizeof(EFI_DEVICE_PATH_PROTOCOL) } \
    }                                                                                            \
  }

static MediaPath kernel_path = MEDIA_PATH({0x6f74726f, 0, 0x4000, {0x80, 0, 0, 0, 0, 0, 0, 3}});
static MediaPath initrd_path = MEDIA_PATH(LINUX_EFI_INITRD_MEDIA_GUID);
static Blob initrd;

static VOID say(CONST CHAR8* prefix, CONST CHAR8* text) {
  CHAR8 line[160];
  SerialPortWrite((UINT8*)line, AsciiSPrint(line, sizeof line, "otro: %a%a\n", prefix, text));
}

static VOID require(BOOLEAN condition, CONST CHAR8* otherwise) {
  if (!condition) {
    say("refused: ", otherwise);
    gRT->ResetSystem(EfiResetShutdown, EFI_SECURITY_VIOLATION, 0, NULL);
    CpuDeadLoop();
  }
}

static UINTN size_of(FIRMWARE_CONFIG_ITEM item, UINTN limit, CONST CHAR8* otherwise) {
  QemuFwCfgSelectItem(item);
  UINTN size = QemuFwCfgRead32();
  require(size > 0 && size <= limit, otherwise);
  return size;
}

static Blob allocate(UINTN size) {
  Blob blob = {AllocateZeroPool(size), size};
  require(blob.data != NULL, "the guest has too little memory");
  return blob;
}

// In pieces, since a TD reads through a shared buffer of the same size.
static VOID read_item(FIRMWARE_CONFIG_ITEM item, UINT8* into, UINTN size) {
  QemuFwCfgSelectItem(item);
  for (UINTN at = 0; at < size; at += SIZE_1MB) {
    QemuFwCfgReadBytes(MIN(size - at, SIZE_1MB), into + at);
  }
}

static Blob read_kernel(VOID) {
  CONST CHAR8* problem = "the host gave no kernel, or one of over 64 MiB";
  FIRMWARE_CONFIG_ITEM item;
  UINTN size;
  // QEMU 10 offers the file as it is. Older ones split it, and patch its header.
  if (!RETURN_ERROR(QemuFwCfgFindFile("etc/boot/kernel", &item, &size))) {
    require(size > 0 && size <= MAX_KERNEL, problem);
    Blob whole = allocate(size);
    read_item(item, whole.data, size);
    return whole;
  }
  UINTN rest = size_of(QemuFwCfgItemKernelSize, MAX_KERNEL, problem);
  UINTN setup = size_of(QemuFwCfgItemKernelSetupSize, MAX_SETUP, "the kernel is no PE image");
  Blob joined = allocate(setup + rest);
  read_item(QemuFwCfgItemKernelSetupData, joined.data, setup);
  read_item(QemuFwCfgItemKernelData, joined.data + setup, rest);
  return joined;
}

// Linux measures exactly these bytes. The suffix is edk2's, which tenants' clients expect.
static Blob read_options(VOID) {
  CONST CHAR8* problem = "the kernel's command line is missing, or longer than 2,047 characters";
  Blob line = allocate(size_of(QemuFwCfgItemCommandLineSize, MAX_LINE, problem));
  read_item(QemuFwCfgItemCommandLineData, line.data, line.size);
  require(AsciiStrnLenS((CHAR8*)line.data, line.size) == line.size - 1, problem);

  CONST CHAR8 suffix[] = " initrd=initrd";
  UINTN length = line.size - 1;
  Blob options = allocate((length + sizeof suffix) * sizeof(CHAR16));
  for (UINTN at = 0; at < length + sizeof suffix; at++) {
    ((CHAR16*)options.data)[at] = at < length ? line.data[at] : suffix[at - length];
  }
  return options;
}

static EFI_STATUS EFIAPI copy_initrd(EFI_LOAD_FILE2_PROTOCOL* self, EFI_DEVICE_PATH_PROTOCOL* path,
                                     BOOLEAN boot_policy, UINTN* size, VOID* into) {
  BOOLEAN fits = into != NULL && *size >= initrd.size;
  *size = initrd.size;
  if (!fits) return EFI_BUFFER_TOO_SMALL;
  CopyMem(into, initrd.data, initrd.size);
  return EFI_SUCCESS;
}

static VOID offer_initrd(VOID) {
  static EFI_LOAD_FILE2_PROTOCOL protocol = {copy_initrd};
  CONST CHAR8* problem = "the host gave no initrd, or one of over 128 MiB";
  initrd = allocate(size_of(QemuFwCfgItemInitrdSize, MAX_INITRD, problem));
  read_item(QemuFwCfgItemInitrdData, initrd.data, initrd.size);
  EFI_HANDLE handle = NULL;
  EFI_STATUS status =
      gBS->InstallMultipleProtocolInterfaces(&handle, &gEfiDevicePathProtocolGuid, &initrd_path,
                                             &gEfiLoadFile2ProtocolGuid, &protocol, NULL);
  require(!EFI_ERROR(status), "the firmware can't offer the initrd");
}

EFI_STATUS EFIAPI QemuLoadKernelImage(EFI_HANDLE* image) {
  SerialPortInitialize();
  say("", TdIsEnabled() ? "The firmware runs in a TD" : "The firmware runs without TDX");
  // Without this protocol, both edk2 and Linux skip their measurements and boot on.
  VOID* found;
  require(!TdIsEnabled() ||
              !EFI_ERROR(gBS->LocateProtocol(&gEfiCcMeasurementProtocolGuid, NULL, &found)),
          "the firmware can't measure");
  require(!EFI_ERROR(EfiGetSystemConfigurationTable(&gEfiAcpiTableGuid, &found)),
          "the host's ACPI tables are missing, or describe a device that the guest does not take");

  Blob kernel = read_kernel();
  Blob options = read_options();
  offer_initrd();
  // LoadImage also takes the TE format, which has no Authenticode hash.
  require(kernel.size > 2 && CompareMem(kernel.data, "MZ", 2) == 0, "the kernel is no PE image");
  EFI_STATUS status = gBS->LoadImage(FALSE, gImageHandle, &kernel_path.vendor.Header, kernel.data,
                                     kernel.size, image);
  require(!EFI_ERROR(status), "the kernel is no PE image, or can't be measured");

  EFI_LOADED_IMAGE_PROTOCOL* loaded;
  status = gBS->HandleProtocol(*image, &gEfiLoadedImageProtocolGuid, (VOID**)&loaded);
  require(!EFI_ERROR(status), "the firmware can't pass on the command line");
  loaded->LoadOptions = options.data;
  loaded->LoadOptionsSize = (UINT32)options.size;
  return EFI_SUCCESS;
}

EFI_STATUS EFIAPI QemuStartKernelImage(EFI_HANDLE* image) {
  CHAR8 problem[80];
  say("", "Starting the kernel");
  EFI_STATUS status = gBS->StartImage(*image, NULL, NULL);
  AsciiSPrint(problem, sizeof problem, "the kernel did not start: %r", status);
  require(FALSE, problem);
  return EFI_ABORTED;
}

// The boot manager links these two. Nothing reaches the first, and no disk holds variables.
EFI_STATUS EFIAPI QemuUnloadKernelImage(EFI_HANDLE image) { return EFI_UNSUPPORTED; }

EFI_STATUS EFIAPI ConnectNvVarsToFileSystem(EFI_HANDLE file_system) { return EFI_UNSUPPORTED; }
