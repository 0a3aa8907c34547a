from .decoder import DecodedImage as DecodedImage
from .decoder import Frame as Frame
from .decoder import convert_to_frame as convert_to_frame
from .decoder import decode as decode  # SHIM
from .decoder import decode_image as decode_image
from .decoder import load_image as load_image
from .decoder import to_frame as to_frame  # SHIM
from .decoder_pool import DecoderPool as DecoderPool
from .errors import DecoderKilledError as DecoderKilledError
from .errors import FileTooLargeError as FileTooLargeError
from .errors import ImageError as ImageError
from .errors import MissingDecoderError as MissingDecoderError
from .errors import NotAnImage as NotAnImage  # SHIM
from .errors import NotAnImageError as NotAnImageError
from .errors import TransientDecodeError as TransientDecodeError
from .errors import UnsupportedFormatError as UnsupportedFormatError
from .filenames import has_image_suffix as has_image_suffix
from .filenames import has_unsupported_image_suffix as has_unsupported_image_suffix
from .filenames import is_clutter as is_clutter  # SHIM
from .filenames import is_non_image_file as is_non_image_file
from .filenames import is_system_directory as is_system_directory
from .filenames import is_system_file as is_system_file
from .limits import MAX_BYTES as MAX_BYTES  # SHIM
from .limits import MAX_FILE_BYTES as MAX_FILE_BYTES
from .limits import MAX_PIXELS as MAX_PIXELS
from .limits import check_file_size as check_file_size
from .reader import FileChangedError as FileChangedError
from .reader import ImageFile as ImageFile
from .reader import read_image_file as read_image_file
from .transcode import DEFAULT_MAX_SIDE as DEFAULT_MAX_SIDE
from .transcode import transcode_image as transcode_image
from .transcode import transcode_mask as transcode_mask
